// Asks for the server's keys, keeps them for this tab, and puts them into headers.

import { byId, setText } from "./dom.js";

const dialog = byId("keys");
const fields = [byId("api-key"), byId("admin-key")];
let keys = fields.map((field) => storage()?.getItem(field.id) ?? "");

// A browser that blocks cookies refuses storage too. The keys then last until a reload.
function storage() {
  try {
    return sessionStorage;
  } catch {
    return null;
  }
}

// A header holds bytes, and the server compares those of UTF-8.
const asBytes = (key) => String.fromCharCode(...new TextEncoder().encode(key));

export const hasKeys = () => keys.some(Boolean);

// The server takes either header, so each route finds the key that it needs.
export function keyHeaders() {
  const [api, admin] = keys.map(asBytes);
  return { ...(api && { authorization: `Bearer ${api}` }), ...(admin && { "x-api-key": admin }) };
}

export function askForKeys(reason) {
  if (dialog.open) return;
  setText(byId("keys-reason"), reason);
  fields.forEach((field, index) => (field.value = keys[index]));
  dialog.showModal();
}

export function onNewKeys(listener) {
  byId("keys-form").addEventListener("submit", listener);
}

onNewKeys(() => {
  keys = fields.map((field) => field.value.trim());
  fields.forEach((field, index) => storage()?.setItem(field.id, keys[index]));
});
byId("open-keys").addEventListener("click", () => askForKeys("The values of --api-key and --admin-api-key."));
