// Repeats a call, one at a time, and only while someone can see the page.

const PERIOD_MS = 1000;

export class Poller {
  #ask;
  #onReply;
  #onError;
  #timer;
  #running = false;
  #round = 0;

  constructor(ask, onReply, onError) {
    this.#ask = ask;
    this.#onReply = onReply;
    this.#onError = onError;
    document.addEventListener("visibilitychange", () => this.#running && this.start());
  }

  // Asks at once. A reply to an earlier question is dropped.
  async start() {
    this.stop();
    this.#running = true;
    if (document.hidden) return;
    const round = this.#round;
    const report = await this.#ask().then(
      (reply) => () => this.#onReply(reply),
      (error) => () => this.#onError(error),
    );
    if (round !== this.#round) return;
    this.#timer = setTimeout(() => this.start(), PERIOD_MS);
    report();
  }

  stop() {
    clearTimeout(this.#timer);
    this.#running = false;
    this.#round += 1;
  }
}
