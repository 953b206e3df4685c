// The little that Gradio's components cannot do by themselves.
(() => {
  // Undoes chat/markdown.py, and leaves out what chat/view.py puts around a message.
  const original = (text) => {
    const answer = text.match(/<!--answer-->\n\n([^]*)\n<div class="ny-footer">/);
    return (answer ? answer[1] : text)
      .replace(/^<div class="ny-images">.*?<\/div>\s{0,2}/, "")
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

  // Gradio's own timer would show an error at every tick while the server is away.
  const readStats = async () => {
    const stats = await fetch("stats").then((reply) => (reply.ok ? reply.json() : null)).catch(() => null);
    document.getElementById("header")?.classList.toggle("ny-away", !stats);
    return stats;
  };

  window.nybble = {
    panel(element, trigger, pollMs, watched) {
      element.addEventListener("click", ({ target, detail }) => {
        if (detail > 1) return; // by the second half of a double click, another button may lie there
        const { action, name, question } = target.closest("button[data-action]")?.dataset ?? {};
        if (action && (!question || confirm(question))) trigger("click", { action, name });
        if (action === "download" || action === "load") scrollTo({ top: 0, behavior: "smooth" }); // to its progress
      });
      if (!pollMs) return;
      let dueAt = 0;
      let seen = null;
      const tick = async () => {
        if (document.hidden || !element.offsetParent) dueAt = 0;
        else if (Date.now() >= dueAt) {
          dueAt = Date.now() + pollMs;
          const stats = await readStats();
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
  };
})();
