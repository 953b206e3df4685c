// The little that Gradio's components cannot do by themselves.
(() => {
  // A message's own text, from what chat/view.py and chat/markdown.py make of it.
  const original = (text) => {
    if (text.startsWith('<div class="ny-said">')) {
      return new DOMParser().parseFromString(text, "text/html").querySelector(".ny-typed").textContent;
    }
    const answer = text.match(/<!--answer-->\n\n([^]*)\n<div class="ny-footer">/);
    return (answer ? answer[1] : text)
      .replaceAll("\u2063", "")
      .replace(/&#00000(33|38|60|96);/g, (_, code) => String.fromCharCode(code));
  };

  // Browsers have no clipboard object on a plain http address other than localhost.
  const copyBySelecting = async (text) => {
    const area = Object.assign(document.createElement("textarea"), { value: text });
    area.style.cssText = "position: fixed; opacity: 0";
    document.body.append(area);
    area.select();
    document.execCommand("copy");
    area.remove();
  };
  const write = navigator.clipboard?.writeText.bind(navigator.clipboard) ?? copyBySelecting;
  if (!navigator.clipboard) Object.defineProperty(navigator, "clipboard", { value: {} });
  navigator.clipboard.writeText = (text) => write(original(text));

  const restoreEditedText = () => {
    const area = document.querySelector("#history textarea");
    if (area && !area.dataset.restored) {
      area.dataset.restored = "yes";
      area.value = original(area.value);
      area.dispatchEvent(new Event("input", { bubbles: true }));
    }
  };
  document.addEventListener("click", () => requestAnimationFrame(restoreEditedText), true);

  // Gradio labels a message with its markup, which a screen reader would spell out. A keyboard must reach what scrolls.
  const repair = () => {
    for (const message of document.querySelectorAll("#history [data-testid][aria-label]")) message.ariaLabel = null;
    for (const area of document.querySelectorAll("#history :is(pre, .thought-group .content):not([tabindex])")) area.tabIndex = 0;
    for (const arrow of document.querySelectorAll("#history [role=button] button")) arrow.inert = true; // its title folds the reasoning
    document.querySelector("#history .examples[role=list]")?.setAttribute("role", "group"); // it has no list items
    document.querySelector("#history textarea:not([aria-label])")?.setAttribute("aria-label", "Edited message");
  };
  new MutationObserver(repair).observe(document.body, { subtree: true, childList: true, attributeFilter: ["aria-label"] });

  // Gradio reloads the page by itself when a broken connection comes back, and would start again at Chat.
  const TABS = "#tabs :is([role=tablist], .overflow-dropdown) button";
  document.addEventListener("click", ({ target }) => {
    if (target.matches(TABS)) history.replaceState({ tab: target.textContent.trim() }, "");
  }, true);
  const returnToTab = () => {
    const tab = [...document.querySelectorAll(TABS)].find((button) => button.textContent.trim() === history.state.tab);
    if (tab) tab.click();
    else setTimeout(returnToTab, 200);
  };
  if (history.state?.tab) returnToTab();

  Object.assign(nybble, {
    panel(element, trigger, pollMs, watched) {
      element.addEventListener("click", ({ target, detail }) => {
        if (detail > 1) return; // by the second half of a double click, another button may lie there
        const { action, name, question } = target.closest("button[data-action]")?.dataset ?? {};
        if (action && (!question || confirm(question))) trigger("click", { action, name });
        if (action === "download" || action === "load") scrollTo({ top: 0, behavior: "smooth" }); // to its progress
        if (action === "load" || action === "serve") nybble.pickCurrentModel();
      });
      if (!pollMs) return;
      let dueAt = 0;
      let seen = null;
      const tick = async () => {
        if (document.hidden || !element.offsetParent) dueAt = 0;
        else if (Date.now() >= dueAt) {
          dueAt = Date.now() + pollMs;
          const stats = await nybble.fetchJson("stats"); // Gradio's own timer would show errors while the server is away
          const now = stats && watched.map((key) => stats[key]).join();
          if (stats && (!watched.length || now !== seen)) trigger("input");
          seen = now;
        }
        if (element.isConnected) setTimeout(tick, 200);
      };
      setTimeout(tick, 50);
    },

    // The file is made here, so the server needs no route that serves files.
    save({ name, text }) {
      const href = URL.createObjectURL(new Blob([text], { type: "text/plain;charset=utf-8" }));
      Object.assign(document.createElement("a"), { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60000);
    },
  });
})();
