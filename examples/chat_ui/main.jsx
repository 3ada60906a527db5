import { useStream } from "@langchain/react";
import { useState } from "react";
import { createRoot } from "react-dom/client";

const API = globalThis.API ?? "http://127.0.0.1:2024";

function App() {
  // A reply that was stopped is not stored. A new key makes the page read the thread again.
  const [loads, setLoads] = useState(0);
  return <Chat key={loads} reload={() => setLoads(loads + 1)} />;
}

function Chat({ reload }) {
  // The thread's id is in the address, so a reload finds the conversation, even during a reply.
  const [threadId, setThreadId] = useState(location.hash.slice(1) || null);
  const stream = useStream({
    apiUrl: API,
    assistantId: "chat",
    threadId,
    onThreadId: (id) => {
      location.hash = id;
      setThreadId(id);
    },
  });
  const say = (text, options) => stream.submit({ messages: [{ type: "human", content: text }] }, options);

  return (
    <>
      <header>
        <h1>Chat</h1>
        <a href="./">New chat</a>
      </header>
      {stream.messages
        .filter((message) => message.type !== "tool")
        .map((message) => (
          <Message key={message.id} stream={stream} message={message} say={say} />
        ))}
      {stream.interrupts.map(({ id, value }) => (
        <article key={id} className="question">
          <p>{value}</p>
          <button onClick={() => stream.respond(true, { interruptId: id })}>Approve</button>
          <button onClick={() => stream.respond(false, { interruptId: id })}>Decline</button>
        </article>
      ))}
      {stream.error && <p role="alert">{stream.error.message}</p>}
      <form action={(form) => void say(form.get("text"))}>
        <input name="text" aria-label="Message" autoComplete="off" autoFocus required />
        {stream.isLoading ? (
          <button key="stop" type="button" onClick={() => stop(stream).then(reload)}>Stop</button>
        ) : (
          <button key="send">Send</button>
        )}
      </form>
    </>
  );
}

function Message({ stream, message, say }) {
  const [editing, setEditing] = useState(false);
  const edit = async (form) => {
    setEditing(false);
    void say(form.get("text"), { forkFrom: await checkpointBefore(stream, message) });
  };
  const regenerate = async () => stream.submit(null, { forkFrom: await checkpointBefore(stream, message) });
  const resultOf = (call) => stream.messages.find((each) => each.tool_call_id === call.id)?.text ?? "…";

  if (editing) {
    return (
      <form action={edit}>
        <input name="text" aria-label="New text" defaultValue={message.text} autoFocus required />
        <button>Save</button>
      </form>
    );
  }
  return (
    <article className={message.type}>
      {message.text && <p className="text">{message.text}</p>}
      {message.tool_calls?.map((call) => (
        <p key={call.id} className="call">
          {call.name}({JSON.stringify(call.args)}) → {resultOf(call)}
        </p>
      ))}
      {!stream.isLoading && message.type === "human" && <button onClick={() => setEditing(true)}>Edit</button>}
      {!stream.isLoading && message.type === "ai" && <button onClick={regenerate}>Regenerate</button>}
    </article>
  );
}

/** From the history, since `useMessageMetadata` knows it only for the latest message. */
async function checkpointBefore(stream, message) {
  const select = ["checkpoint", "parent_checkpoint", "values.messages"];
  const states = await stream.client.threads.getHistory(stream.threadId, { limit: 1000, select });
  const byId = new Map(states.map((state) => [state.checkpoint.checkpoint_id, state]));
  let state = states[0];
  while (state?.values.messages?.some(({ id }) => id === message.id)) {
    state = byId.get(state.parent_checkpoint?.checkpoint_id);
  }
  if (!state) throw new Error("This message is too far back to change.");
  return state.checkpoint.checkpoint_id;
}

/** `stream.stop()` alone cancels only a run that began since the page loaded. */
async function stop(stream) {
  const { client, threadId } = stream;
  for (const run of await client.runs.list(threadId)) {
    if (["pending", "running"].includes(run.status)) await client.runs.cancel(threadId, run.run_id, true);
  }
}

createRoot(document.getElementById("app")).render(<App />);
