"""Parameters that mean the same in every command."""

from __future__ import annotations

from typing import Annotated

from cyclopts import Parameter

_JSON = "JSON, a file that holds it, or - for standard input"

GraphName = Annotated[
    str, Parameter(help="module:variable, file.py:variable, or a name in ./langgraph.json.")
]
Thread = Annotated[str, Parameter(help="The thread's id.")]
Db = Annotated[str, Parameter(help="The database's path or postgresql:// URL.")]
GraphDb = Annotated[
    str | None,
    Parameter(
        help="The database's path or URL. The default is the graph's own on disk, or else aiograph.db."
    ),
]
At = Annotated[str | None, Parameter(help="A step's number or a checkpoint's id. The default is the newest.")]
Subgraph = Annotated[str, Parameter(help="A subgraph's namespace, as `show` prints it.", show_default=False)]
Json = Annotated[bool, Parameter(help="Print JSON.", show_default=False)]
Compat = Annotated[
    bool, Parameter(help="Make `import langgraph` give aiograph in your code.", show_default=False)
]
Progress = Annotated[
    bool, Parameter(help="Show counts for each node in place of steps and tokens.", show_default=False)
]
Context = Annotated[str | None, Parameter(help=f"The run's context: {_JSON}.", allow_leading_hyphen=True)]
Config = Annotated[str | None, Parameter(help=f"The run's config: {_JSON}.", allow_leading_hyphen=True)]
Input = Annotated[str, Parameter(help=f"The input: {_JSON}.", allow_leading_hyphen=True)]
Values = Annotated[str | None, Parameter(help=f"The update: {_JSON}.", allow_leading_hyphen=True)]
Spending = Annotated[
    list[str] | None,
    Parameter(
        help="Start nothing new once this is spent: a number of total_tokens, or KEY=AMOUNT such as cost=5. "
        "It can be given for several keys.",
        negative=(),
    ),
]

DEFAULT_DB = "aiograph.db"
