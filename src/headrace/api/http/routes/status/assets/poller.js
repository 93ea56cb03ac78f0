// Repeats a call, one at a time, and only while someone can see the page.

const PERIOD_MS = 1000;

export class Poller {
  #request;
  #onReply;
  #onError;
  #timer;
  #running = false;
  #round = 0;

  constructor(request, onReply, onError) {
    this.#request = request;
    this.#onReply = onReply;
    this.#onError = onError;
    document.addEventListener("visibilitychange", () => this.#running && this.start());
  }

  // Polls at once. The reply to any earlier poll is ignored.
  async start() {
    this.stop();
    this.#running = true;
    if (document.hidden) return;
    const round = this.#round;
    const report = await this.#request().then(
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
