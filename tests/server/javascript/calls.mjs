// Every call of the JavaScript SDK, against the server at the first argument.
import { Client } from "@langchain/langgraph-sdk";
import { deepEqual, equal, ok, rejects } from "node:assert/strict";

const client = new Client({ apiUrl: process.argv[2], apiKey: null, callerOptions: { maxRetries: 0 } });
const { assistants, crons, runs, store, threads } = client;
const called = new Set();
for (const [part, object] of Object.entries({ assistants, crons, runs, store, threads })) {
  for (const name of Object.getOwnPropertyNames(Object.getPrototypeOf(object))) {
    if (name === "constructor") continue;
    const method = object[name].bind(object);
    called.add(`${part}.${name}`);
    object[name] = (...given) => (called.delete(`${part}.${name}`), method(...given));
  }
}
const all = async (items) => {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
};
const RUN = ["first", "wait", "last"];
ok((await client.info()).flags.crons);

const made = await assistants.create({ graphId: "steps", name: "mine", config: { tags: ["a"] } });
const id = made.assistant_id;
equal((await assistants.update(id, { description: "new" })).version, 2);
equal((await assistants.getVersions(id)).length, 2);
equal((await assistants.setLatest(id, 1)).description, null);
equal((await assistants.get(id)).name, "mine");
equal((await assistants.search({ name: "mine", sortBy: "updated_at", includePagination: true })).assistants.length, 1);
equal(await assistants.count({ graphId: "steps" }), 2);
ok((await assistants.getGraph(id, { xray: 1 })).nodes.length > 3);
equal((await assistants.getSchemas(id)).graph_id, "steps");
deepEqual(Object.keys(await assistants.getSubgraphs("nested", { namespace: "inner", recurse: true })), ["inner"]);

const thread = (await threads.create({ graphId: "steps", ttl: 60 })).thread_id;
const following = threads.joinStream(thread, { streamMode: ["lifecycle"], lastEventId: "-" });
const parts = await all(
  runs.stream(thread, id, {
    input: {},
    streamMode: ["values", "lifecycle"],
    streamNamespaces: [""],
    feedbackKeys: ["score"],
    config: { configurable: { __event_streaming_v2: false } },
  }),
);
deepEqual(parts.at(-1).data.log, RUN);
const { run_id } = parts[0].data;
equal((await following.next()).value.data.run_id, run_id);
equal((await following.next()).value.data.status, "run_done");
await following.return();
for (const where of [thread, null]) {
  deepEqual((await all(runs.joinStream(where, run_id, { lastEventId: "-1", checkpointId: "c" }))).at(-1).data.log, RUN);
}
deepEqual((await runs.join(thread, run_id)).log, RUN);
equal((await runs.get(thread, run_id)).assistant_id, id);
deepEqual((await runs.list(thread, { select: ["kwargs", "cancel_reason"] }))[0].kwargs.config.tags, ["a"]);
deepEqual(await runs.wait(null, "typed", { input: { amount: 1 } }), { amount: 2 });
const later = await runs.create(thread, id, { input: {}, afterSeconds: 600 });
await runs.cancel(thread, later.run_id, true, "interrupt", { reason: "taken" });
await runs.delete(thread, later.run_id);
await runs.cancelMany({ threadId: thread, status: "all" });
const [batched] = await runs.createBatch([{ assistantId: "typed", input: { amount: 2 }, multitaskStrategy: "reject" }]);
deepEqual(await runs.join(batched.thread_id, batched.run_id), { amount: 4 });

equal((await threads.get(thread, { include: ["ttl"] })).ttl.ttl_minutes, 60);
await threads.update(thread, { metadata: { a: 1 }, ttl: 90, returnMinimal: true });
await threads.patchState(thread, { b: 2 });
const select = ["thread_id", "state_updated_at", "config", "context"];
const [found] = await threads.search({ metadata: { a: 1, b: 2 }, sortBy: "state_updated_at", select, extract: { last: "values.log[-1]" } });
deepEqual([found.config.tags, found.extracted], [["a"], { last: "last" }]);
const copy = (await threads.copy(thread)).thread_id;
equal(await threads.count({ metadata: { a: 1 } }), 2);
const { configurable } = await threads.updateState(copy, { values: { log: ["edit"] } });
equal((await threads.getState(copy, configurable.checkpoint_id, { select: ["values.log"] })).values.log.at(-1), "edit");
equal((await threads.prune([copy], { strategy: "keep_latest" })).pruned_count, 1);
equal((await threads.getHistory(copy)).length, 1);
await threads.delete(copy);

const cron = await crons.createForThread(thread, id, { schedule: "0 0 1 1 *", input: {}, timezone: "Asia/Tokyo" });
const free = await crons.create("steps", { schedule: "0 0 1 1 *", input: {}, onRunCompleted: "keep" });
equal((await crons.update(cron.cron_id, { enabled: false })).next_run_date, null);
deepEqual(await crons.search({ enabled: false, sortBy: "next_run_date", select: ["cron_id"] }), [{ cron_id: cron.cron_id }]);
await crons.delete(free.cron_id);
await assistants.delete(id, { deleteThreads: true });
equal(await crons.count(), 0);
await rejects(threads.get(thread), /404/);

await store.putItem(["js"], "k", { n: 1 });
deepEqual((await store.getItem(["js"], "k")).value, { n: 1 });
equal((await store.searchItems(["js"])).items.length, 1);
deepEqual(await store.listNamespaces({ prefix: ["js"] }), { namespaces: [["js"]] });
await store.deleteItem(["js"], "k");

const chat = threads.stream({ assistantId: "chat" });
await chat.run.start({ input: { messages: [{ role: "user", content: "which weekday?" }] } });
const [messages, calls] = await Promise.all([all(chat.messages), all(chat.toolCalls)]);
deepEqual((await messages[0].toolCalls)[0].args, { day: "2030-05-01" });
deepEqual([await messages[1].text, (await messages[1].usage).total_tokens], ["The tool said: Wednesday", 10]);
deepEqual([calls[0].name, await calls[0].output], ["weekday", "Wednesday"]);
equal((await chat.output).messages.length, 4);
equal((await chat.state.get({ namespace: [], keys: ["messages"] })).values.messages.length, 4);
equal((await chat.state.listCheckpoints({ limit: 2 })).checkpoints.length, 2);
await chat.close();

const nested = threads.stream({ assistantId: "nested" });
await nested.run.start({ input: {} });
deepEqual((await all(nested.subgraphs)).map((each) => each.name), ["inner"]);
deepEqual([nested.interrupted, nested.interrupts.map((each) => each.payload)], [true, ["send it?"]]);
equal((await nested.agent.getTree()).tree.children[0].graph_name, "inner");
await rejects(nested.input.respond({ interrupt_id: "0".repeat(32), response: 1 }), { code: "no_such_interrupt" });
await nested.close();

deepEqual([...called], [], "These calls are not tested.");
