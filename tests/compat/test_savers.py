"""Savers written for LangGraph, in a program that has called `compat.install()`."""

from langgraph.checkpoint.memory import InMemorySaver as TheirMemory

from tests.checkpoint.test_adapter import begin, rest_of
from tests.mongo_server import shared_mongo
from tests.support import run_python


def test_a_thread_that_langgraph_paused_in_mongodb_resumes():
    url = shared_mongo().url
    from langgraph.checkpoint.mongodb import MongoDBSaver

    with MongoDBSaver.from_conn_string(url, "compat") as saver:
        for each in (saver, intact := TheirMemory()):
            begin("sent subgraphs", "langgraph", each)
    program = """
        import sys, aiograph.compat
        aiograph.compat.install()
        from langgraph.checkpoint.mongodb import MongoDBSaver
        from langgraph.graph import START, StateGraph
        from langgraph.types import Command, Send, interrupt
        from tests.support import line, thread
        inner = line("x", ("y", lambda state: {"log": [interrupt(state["log"][0])]})).compile()
        builder = line("a").add_node("work", inner).add_conditional_edges("a", lambda _: 1 / 0)
        with MongoDBSaver.from_conn_string(sys.argv[1], "compat") as saver:
            graph = builder.compile(checkpointer=saver)
            answers = {q.id: f"yes to {q.value}" for q in graph.get_state(thread()).interrupts}
            print(graph.invoke(Command(resume=answers), thread()))
    """
    assert run_python(program, url) == f"{rest_of('sent subgraphs', 'langgraph', intact)[0][0]}\n"


def test_the_base_classes_serve_langgraphs_subclasses_and_our_savers():
    program = """
        import aiograph, aiograph.compat
        aiograph.compat.install()
        from langchain.agents import create_agent
        from langchain_core.language_models import FakeListChatModel
        from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
        from langgraph.checkpoint.memory import InMemorySaver, MemorySaver

        class Audited(MemorySaver):
            def put(self, config, checkpoint, metadata, versions):
                steps.append(metadata["step"])
                return super().put(config, checkpoint, metadata, versions)

        class Own(BaseCheckpointSaver[int]):
            def get_tuple(self, config):
                return getattr(self, "last", None)
            def put(self, config, checkpoint, metadata, versions):
                copy = self.serde.loads_typed(self.serde.dumps_typed(checkpoint))
                self.last = CheckpointTuple(config, copy, metadata)
            def put_writes(self, *arguments):
                pass

        steps, config = [], {"configurable": {"thread_id": "1"}}
        for saver in (Audited(), Own(), InMemorySaver(), aiograph.SqliteSaver(":memory:")):
            assert isinstance(saver, BaseCheckpointSaver)
            agent = create_agent(FakeListChatModel(responses=["Hi!"]), checkpointer=saver)
            print([len(agent.invoke({"messages": "Hello"}, config)["messages"]) for _ in range(2)], end=" ")
        assert isinstance(aiograph.InMemorySaver(), InMemorySaver) and InMemorySaver().list_threads() == []
        print(steps)
    """
    assert run_python(program) == "[2, 4] " * 4 + "[-1, 0, 1, 2, 3, 4]\n"
