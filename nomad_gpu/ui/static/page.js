// Fetches the view again and again, and changes only the elements that differ. So the reader keeps
// their scroll position, their focus and any text that they have selected.
"use strict";

const NOT_READ_YET = 202, NEEDS_TOKEN = 401;
const [view, filters, signIn, forget, offline, updating] =
  ["view", "filters", "sign-in", "forget", "offline", "updating"].map((id) => document.getElementById(id));
let timer, latest = 0, shown = "";

async function refresh() {
  clearTimeout(timer);
  const turn = ++latest, token = sessionStorage.getItem("token");
  let response, html;
  try {
    const headers = token ? { "X-Nomad-Token": token } : {};
    response = await fetch(`view${location.search}`, { headers, signal: AbortSignal.timeout(10000) });
    html = response.ok || response.status === NEEDS_TOKEN ? await response.text() : undefined;
  } catch {
    // `offline` says so.
  }
  if (turn !== latest) return;
  offline.hidden = html !== undefined;
  forget.hidden = !token;
  if (html !== undefined) signIn.hidden = response.status !== NEEDS_TOKEN;
  // After an absence the server has to read again. Until then the old view stays, dimmed.
  updating.hidden = !(response?.status === NOT_READ_YET && document.getElementById("columns"));
  if (html !== undefined && html !== shown && updating.hidden) {
    const fresh = document.createElement("template");
    fresh.innerHTML = shown = html;
    update(view, fresh.content);
  }
  if (!document.hidden) timer = setTimeout(refresh, response?.status === NOT_READ_YET ? 200 : 1000);
}

// Gives `element` the children of `fresh`. One is reused if it has the same id, or else the same place.
function update(element, fresh) {
  const ids = new Set([...fresh.children].map((each) => each.id));
  for (const each of [...element.children]) if (each.id && !ids.has(each.id)) each.remove();
  const byId = new Map([...element.children].map((each) => [each.id, each]));
  let next = element.firstChild;
  for (const wanted of [...fresh.childNodes]) {
    const old = wanted.id ? byId.get(wanted.id) : next?.id ? null : next;
    if (old?.nodeName !== wanted.nodeName) {
      element.insertBefore(wanted, next);
      continue;
    }
    // What stands before it is no longer wanted, or is put back by its id.
    while (old.isConnected && next && next !== old) {
      const passed = next;
      next = next.nextSibling;
      passed.remove();
    }
    if (old === next) next = next.nextSibling;
    else element.insertBefore(old, next);
    if (!old.isEqualNode(wanted)) updateNode(old, wanted);
  }
  while (next?.nextSibling) next.nextSibling.remove();
  next?.remove();
}

function updateNode(old, wanted) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.data = wanted.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of wanted.attributes) old.setAttribute(name, value);
  update(old, wanted);
}

function followAddress() {
  const query = new URLSearchParams(location.search);
  for (const input of filters.elements) input.value = query.get(input.name) ?? "";
  refresh();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='?']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.pushState(null, "", link.href);
  if (!link.matches(".device, #close")) scrollTo(0, 0);
  followAddress();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") document.getElementById("close")?.click();
});
filters.addEventListener("input", ({ target }) => {
  const query = new URLSearchParams(location.search);
  if (target.value) query.set(target.name, target.value);
  else query.delete(target.name);
  history.replaceState(null, "", `?${query}`);
  clearTimeout(timer);
  timer = setTimeout(refresh, 150);
});
signIn.addEventListener("submit", (event) => {
  event.preventDefault();
  // A header cannot hold the curly quotes and invisible marks that come with pasted text.
  sessionStorage.setItem("token", signIn.elements.token.value.replace(/[^ -~]/g, " "));
  signIn.reset();
  refresh();
});
forget.addEventListener("click", () => {
  sessionStorage.clear();
  view.replaceChildren();
  shown = "";
  refresh();
});
document.addEventListener("visibilitychange", refresh);
addEventListener("popstate", followAddress);
followAddress();
