// Turns the server's counters into the last minutes' rates and means. The page keeps this history, not the server.

const KEPT_SECONDS = 120;
const SMOOTHING_SECONDS = 5;
const GAP_SECONDS = 8; // a longer interval between samples is drawn as a gap

export class History {
  points = [];
  #window = [];

  add(overview) {
    const { uptime, queue_pressure: pressure } = overview;
    const elapsed = uptime - (this.#window.at(-1)?.uptime ?? -Infinity);
    if (elapsed < 0) this.points = []; // the server was restarted
    if (elapsed < 0 || elapsed > GAP_SECONDS) this.#window = [];
    this.#window.push(overview);
    while (uptime - this.#window[1]?.uptime >= SMOOTHING_SECONDS) this.#window.shift();

    const before = this.#window[0];
    const rate = (name) => (overview.counters[name] - before.counters[name]) / (uptime - before.uptime);
    const added = (name) => overview[name].count - before[name].count;
    const mean = (name) => (overview[name].seconds - before[name].seconds) / added(name);
    this.points = this.points.filter((point) => uptime - point.at <= KEPT_SECONDS);
    this.points.push({
      at: uptime,
      afterGap: before === overview,
      output: before === overview ? overview.tokens_per_second : rate("generated_tokens"),
      prompt: rate("prefill_tokens"),
      firstToken: mean("first_token"),
      started: added("first_token"),
      interToken: mean("inter_token"),
      capacity: pressure.capacity,
      deferred: pressure.deferred,
    });
  }
}
