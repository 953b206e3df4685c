// The page around Gradio's tabs: it follows the server's status, and takes the tabs in.
window.nybble = {
  make: (tag, properties, ...children) => {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  },
  randomHex: (length) => [...crypto.getRandomValues(new Uint8Array(length))].map((byte) => (byte % 16).toString(16)).join(""),
  // One value in localStorage or sessionStorage. It is read at each use, since another tab may have written it.
  stored: (storage, key, usual) => ({
    get: () => JSON.parse(storage.getItem(key)) ?? usual,
    set: (value) => storage.setItem(key, JSON.stringify(value)),
  }),
  fetchJson: (path) => fetch(path).then((reply) => (reply.ok ? reply.json() : null)).catch(() => null),
};

(() => {
  const POLL_MS = 1000;
  const LOADING_POLL_MS = 400;
  const [status, offline] = ["status", "offline"].map((id) => document.getElementById(id));
  const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
  let drawn = null;

  // The page may have been opened as user:key@host, and `fetch` refuses a path that is relative to that.
  document.head.append(nybble.make("base", { href: location.origin + location.pathname }));

  // Whether the server answers. Each result is also a "status" event, whose detail is null if it does not.
  nybble.checkStatus = async () => {
    const now = await nybble.fetchJson("ui/status");
    [status.hidden, offline.hidden] = [!now, !!now];
    if (now && now.html !== drawn) status.innerHTML = drawn = now.html;
    document.dispatchEvent(new CustomEvent("status", { detail: now }));
    return !!now;
  };

  const followStatus = async () => {
    for (;;) {
      if (!document.hidden) await nybble.checkStatus();
      await pause(status.querySelector(".ny-bar") ? LOADING_POLL_MS : POLL_MS);
    }
  };

  // Within this page and not by a reload, which would swallow what is being typed.
  const takeTabsIn = async () => {
    const text = await fetch("ui/tabs").then((reply) => (reply.ok ? reply.text() : null)).catch(() => null);
    if (!text) return pause(POLL_MS).then(takeTabsIn);
    const page = new DOMParser().parseFromString(text, "text/html");
    page.querySelector("gradio-app").inert = true; // until composer.js has moved the message box into it
    const markup = (selector) => [...page.querySelectorAll(selector)].map((part) => part.outerHTML).join("");
    document.body.insertAdjacentHTML("beforeend", markup("gradio-app"));
    document.head.append(document.createRange().createContextualFragment(markup("head script, link[rel=stylesheet]")));
  };

  addEventListener("DOMContentLoaded", () => {
    followStatus();
    takeTabsIn();
  });
})();
