from concurrent.futures import ThreadPoolExecutor

import langgraph.graph
import pytest
from langchain_core.callbacks import BaseCallbackHandler, CallbackManager
from langchain_core.runnables import RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config

import aiograph.graph
from aiograph._engine.run import Observer
from aiograph.graph import START, MessagesState, StateGraph
from aiograph.graph.message import push_message
from aiograph.types import RetryPolicy
from tests._langchain.graphs import HI, chatting, single
from tests.llm_server import Model


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("options", [{}, {"disable_streaming": True}])
async def test_messages_as_in_langgraph(is_async, options):
    async def run(engine):
        graph, config = chatting(engine, is_async, **options), {"tags": ["t"], "metadata": {"m": 1}}
        if is_async:
            chunks = [chunk async for chunk in graph.astream(HI, config, stream_mode="messages")]
        else:
            chunks = graph.stream(HI, config, stream_mode="messages")
        keys = "langgraph_node", "langgraph_step", "m", "ls_provider"
        return [(type(m), m.content, [metadata.get(key) for key in keys]) for m, metadata in chunks]

    assert await run(aiograph) == await run(langgraph)


def test_tokens_of_a_subgraph_come_once():
    chunks = single(chatting(aiograph)).stream(HI, stream_mode="messages", subgraphs=True)
    assert [message.content for _, (message, _) in chunks if message.content] == ["he", "llo", "extra"]


@pytest.mark.parametrize("mode", ["values", "messages"])
def test_usage_is_counted_once_even_under_a_chain_with_its_own_callbacks(mode):
    seen = []

    class Usage(Observer):
        def used(self, task, usage):
            seen.append(usage["total_tokens"])

    chain = RunnableLambda(str) | Model("hello").chat(stream_usage=True)
    graph = single(
        single(lambda state: {"messages": chain.invoke("x", {"callbacks": [BaseCallbackHandler()]})})
    )
    list(graph.stream(HI, stream_mode=mode, _observers=(Usage(),)))
    assert seen == [10]
    assert var_child_runnable_config.get() is None


@pytest.mark.parametrize("given", [lambda: None, lambda: CallbackManager.configure()])
def test_usage_is_counted_once_while_tokens_are_streamed(given):
    seen = []

    class Usage(Observer):
        def used(self, task, usage):
            seen.append(usage["total_tokens"])

    inner = single(lambda state: {"messages": Model("hello").chat(stream_usage=True).invoke("x")})

    def node(state):
        assert len([*inner.stream(HI, {"callbacks": given()}, stream_mode="messages")]) > 1

    single(node).invoke(HI, _observers=(Usage(),))
    assert seen == [10]


def test_push_message():
    def node(state):
        push_message(("ai", "working"))
        push_message(("ai", "unsaved"), state_key=None)
        return {"messages": [("ai", "done")]}

    graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile()
    assert [m.content for m in graph.invoke(HI)["messages"]] == ["hi", "working", "done"]
    assert [m.content for m, _ in graph.stream(HI, stream_mode="messages")][:2] == ["working", "unsaved"]


def test_a_failed_attempt_pushes_nothing():
    attempts = []

    def node(state):
        attempts.append(push_message(f"attempt {len(attempts) + 1}"))
        if len(attempts) == 1:
            raise ConnectionError

    state = single(node, retry_policy=RetryPolicy(initial_interval=0, jitter=False)).invoke(HI)
    assert [message.content for message in state["messages"]] == ["hi", "attempt 2"]


def test_a_call_without_the_runs_callbacks_is_not_streamed():
    chat = Model("secret").chat()
    graph = single(lambda state: chat.invoke("x", {"callbacks": []}) and None)
    assert [*graph.stream(HI, stream_mode="messages")] == []


def test_a_model_on_a_thread_of_the_nodes_own_streams_if_it_is_given_the_config():
    def node(state, config):
        with ThreadPoolExecutor() as pool:
            pool.submit(Model("hello").chat().invoke, "x", config).result()

    assert "".join(token.content for token, _ in single(node).stream(HI, stream_mode="messages")) == "hello"
