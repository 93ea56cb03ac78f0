// A small streaming chat, which says where each answer's time went.

import { getModelInfo, streamChat } from "./api.js";
import { openDetails } from "./details.js";
import { byId, element, setText, showFacts } from "./dom.js";
import { count, duration } from "./format.js";
import { askForKeys } from "./keys.js";

const [transcript, composer, input, send, note] = ["transcript", "composer", "message", "send", "chat-note"].map(byId);
const DEFAULT_NOTE = note.textContent;

let messages = [];
let answering = null; // the AbortController of the reply that is streaming

async function whyUnavailable() {
  try {
    const { is_generation: generates, disaggregation_mode: role } = await getModelInfo();
    if (!generates) return "This is an embedding model, so it cannot chat.";
    return role === "null" ? "" : `This ${role} worker answers only through a gateway.`;
  } catch (error) {
    // Any other failure is reported when the user sends a message.
    return error.status === 404 ? "With --grpc-mode, this server answers only over gRPC." : "";
  }
}

export async function adaptChat() {
  const unavailable = await whyUnavailable();
  setText(note, unavailable || DEFAULT_NOTE);
  for (const part of [transcript, composer, byId("clear-chat")]) part.hidden = Boolean(unavailable);
}

// Applies a change and scrolls to the end of the transcript, unless the user has scrolled up.
function keepingScroll(change) {
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 24;
  change();
  if (atEnd) transcript.scrollTop = transcript.scrollHeight;
}

async function sendMessage(question) {
  const rid = `chat-${Math.random().toString(36).slice(2, 10)}`;
  const [reasoning, answer] = [new Text(), new Text()];
  const turn = element("div", "answer", element("p", "reasoning", reasoning), element("p", "said", answer));
  const conversation = messages; // Clear replaces `messages`, and must not get this turn
  const asked = { role: "user", content: question };
  transcript.append(element("p", "question", question), turn);
  transcript.scrollTop = transcript.scrollHeight;
  const started = performance.now();
  const result = {};
  try {
    for await (const { choices: [choice], usage } of streamChat(rid, [...conversation, asked], answering.signal)) {
      result.firstToken ??= (performance.now() - started) / 1000;
      result.usage ??= usage;
      if (choice?.finish_reason) result.lastChoice = choice;
      keepingScroll(() => {
        reasoning.appendData(choice?.delta.reasoning_content ?? "");
        answer.appendData(choice?.delta.content ?? "");
      });
    }
    keepingScroll(() => turn.append(report(rid, result)));
  } catch (error) {
    const stopped = answering.signal.aborted;
    keepingScroll(() => turn.append(element("p", stopped ? "note" : "error", stopped ? "Stopped." : error.message)));
    if (!stopped && !answer.length) input.value ||= question;
    if (error.status === 401) askForKeys("Chatting needs the API key.");
  }
  if (answer.length) conversation.push(asked, { role: "assistant", content: answer.data });
}

function report(rid, { firstToken, usage, lastChoice: { timings, finish_reason: reason } }) {
  const facts = element("dl", "facts");
  showFacts(facts, {
    Queue: duration(timings.queue),
    "First token": duration(usage.completion_tokens ? firstToken : null),
    "Tokens/s": count(usage.completion_tokens > 1 ? (usage.completion_tokens - 1) / timings.decode : null),
    Cached: `${count(usage.prompt_tokens_details.cached_tokens)} of ${count(usage.prompt_tokens)}`,
    Ended: reason === "stop" ? null : reason,
  });
  const timeline = element("button", "plain", "Timeline");
  timeline.addEventListener("click", () => openDetails(rid));
  return element("footer", "", facts, timeline);
}

function setAnswering(controller) {
  answering = controller;
  setText(send, controller ? "Stop" : "Send");
  transcript.ariaBusy = String(Boolean(controller)); // a screen reader then reads the answer once, when it is whole
}

composer.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (answering) return answering.abort();
  const question = input.value.trim();
  if (!question) return;
  input.value = "";
  setAnswering(new AbortController());
  await sendMessage(question);
  setAnswering(null);
});

input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) composer.requestSubmit();
});

byId("clear-chat").addEventListener("click", () => {
  answering?.abort();
  messages = [];
  transcript.replaceChildren();
});
