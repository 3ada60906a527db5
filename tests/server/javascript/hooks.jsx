// The other ways to call `useStream`: the older hook of the SDK, and the newer one over a WebSocket.
import { useStream as useOlder } from "@langchain/langgraph-sdk/react";
import { useMessageMetadata, useStream } from "@langchain/react";
import { useState } from "react";
import { createRoot } from "react-dom/client";

const query = new URLSearchParams(location.search);
globalThis.toolEvents = [];

function Page() {
  const [threadId, setThreadId] = useState(location.hash.slice(1) || null);
  const onThreadId = (id) => {
    location.hash = id;
    setThreadId(id);
  };
  const options = { apiUrl: globalThis.API, assistantId: "chat", threadId, onThreadId };
  const onToolEvent = (event) => globalThis.toolEvents.push([event.event, event.name]);
  const stream = query.has("older")
    ? useOlder({ ...options, reconnectOnMount: true, onToolEvent })
    : useStream({ ...options, transport: query.get("transport") });
  globalThis.stream = stream;
  if (!query.has("older")) globalThis.parentId = useMessageMetadata(stream, stream.messages.at(-1)?.id)?.parentCheckpointId;
  const text = ({ content }) => (typeof content === "string" ? content : content.map((part) => part.text).join(""));
  return (
    <>
      {stream.messages.map((each) => text(each) && <p key={each.id} className="text">{text(each)}</p>)}
      <output>{stream.error ? String(stream.error) : stream.isLoading ? "loading" : "idle"}</output>
    </>
  );
}

createRoot(document.getElementById("app")).render(<Page />);
