"""Ready-made nodes and graphs for tool calling. All but `tools_condition` need langchain-core."""

from typing import TYPE_CHECKING

from aiograph._lazy import exports

if TYPE_CHECKING:
    from aiograph.prebuilt._routing import tools_condition
    from aiograph.prebuilt.chat_agent_executor import create_react_agent
    from aiograph.prebuilt.tool_node import InjectedState, InjectedStore, ToolNode, ToolRuntime

__all__ = [
    "InjectedState",
    "InjectedStore",
    "ToolNode",
    "ToolRuntime",
    "create_react_agent",
    "tools_condition",
]

__getattr__ = exports(
    __name__,
    {
        **dict.fromkeys(__all__, "aiograph.prebuilt.tool_node"),
        "create_react_agent": "aiograph.prebuilt.chat_agent_executor",
        "tools_condition": "aiograph.prebuilt._routing",
    },
)
