// Polls the server, and hands each reply to the parts of the page.

import { getOverview } from "./api.js";
import { showCharts } from "./charts.js";
import { adaptChat } from "./chat.js";
import { byId } from "./dom.js";
import { setHeadline, showHeadline, staleness } from "./headline.js";
import { askForKeys, hasKeys, onNewKeys } from "./keys.js";
import { assignColours } from "./lists.js";
import { showLive } from "./live.js";
import { Poller } from "./poller.js";
import { showRecent } from "./recent.js";

const ROWS = 10; // of each list
const WHICH_KEY = "Watching takes the admin key, or the API key if that is the only one.";

const [find, freeze] = ["find", "freeze"].map(byId);
const poller = new Poller(() => getOverview(ROWS, wanted()), show, fail);
let knownUptime = Infinity; // a lower uptime means a restart, perhaps with another model

const wanted = () => find.value.trim();

function show(overview) {
  document.body.classList.remove("stale");
  if (overview.uptime < knownUptime) adaptChat();
  knownUptime = overview.uptime;
  assignColours(overview);
  showHeadline(overview);
  showCharts(overview);
  showLive(overview, Boolean(wanted()));
  showRecent(overview, Boolean(wanted()));
}

function fail({ status, message }) {
  document.body.classList.add("stale");
  knownUptime = Infinity;
  if (status === 401) {
    const reason = hasKeys() ? "The server refused these keys." : "This server needs a key.";
    poller.stop();
    setHeadline("Locked", "warn", reason, WHICH_KEY);
    askForKeys(`${reason} ${WHICH_KEY}`);
  } else if (status) {
    setHeadline("Error", "bad", `The server answered ${status}`, `${message} ${staleness()}`);
  } else {
    setHeadline("Unreachable", "bad", "The server does not answer", `Trying again every second. ${staleness()}`);
  }
}

function resume() {
  freeze.ariaPressed = "false";
  poller.start();
}

freeze.addEventListener("click", () => {
  if (freeze.ariaPressed === "true") return resume();
  freeze.ariaPressed = "true";
  poller.stop();
  setHeadline("Frozen", "warn", "This page is not updating", `The server carries on. ${staleness()}`);
});
find.addEventListener("input", resume);
onNewKeys(() => {
  knownUptime = Infinity;
  resume();
});

setHeadline("Connecting", "warn", "", "");
resume();
