// The calls that the page makes to its server.

import { keyHeaders } from "./keys.js";

const TIMEOUT_MS = 5000;

// A `status` of 0 means that no reply came.
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

const messageOf = (body) => body?.error?.message ?? body?.error ?? body?.message;

async function call(path, { body, signal = AbortSignal.timeout(TIMEOUT_MS) } = {}) {
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const headers = { ...keyHeaders(), ...(body && { "content-type": "application/json" }) };
  const response = await fetch(path, { ...post, headers, signal, cache: "no-store" }).catch(() => {
    throw new ApiError("The server does not answer.", 0);
  });
  if (response.ok) return response;
  const errorBody = await response.json().catch(() => null); // a proxy's error may be HTML
  throw new ApiError(messageOf(errorBody) ?? `The reply had status ${response.status}.`, response.status);
}

export async function getOverview(limit, rid) {
  return (await call(`requests?${new URLSearchParams({ limit, ...(rid && { rid }) })}`)).json();
}

export const getModelInfo = async () => (await call("model_info")).json();

export const abortRequest = (rid) => call("abort_request", { body: { rid } });

export async function* streamChat(rid, messages, signal) {
  const body = { rid, messages, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", { body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection closed before the answer ended.", 0);
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new ApiError(messageOf(chunk), response.status);
      yield chunk;
    }
  }
}
