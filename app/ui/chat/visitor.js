// What a browser keeps between visits: the secret that leads to its chats, which of them is open, and its settings.
(() => {
  const OLD_KEY = "nybble-visitor-1"; // encrypted by Gradio, which gives it to `arrive`
  const secret = nybble.stored(localStorage, "nybble-visitor-2", null);
  const [tabsChat, lastChat] = [sessionStorage, localStorage].map((storage) => nybble.stored(storage, "nybble-chat-1", null));
  const settings = nybble.stored(localStorage, "nybble-settings-1", null);
  const systems = nybble.stored(localStorage, "nybble-systems-1", {}); // typed, by chat. "" is for a new one

  // Of two tabs that do this at once the later wins, long before either has a chat to keep.
  if (!secret.get() && !localStorage.getItem(OLD_KEY)) secret.set(nybble.randomHex(32));

  // A moment later, when a slider's number has followed it.
  const keepSettings = () => void setTimeout(() => {
    const fields = document.querySelectorAll("#settings input:is([type=number], [type=checkbox])");
    settings.set([...fields].map((field) => (field.type === "checkbox" ? field.checked : field.valueAsNumber)));
  });

  // Gradio's own events miss what a mouse pastes, and stop while the server is away.
  document.addEventListener("input", ({ target }) => {
    if (target.closest("#system")) systems.set({ ...systems.get(), "": target.value, [tabsChat.get()]: target.value });
    else if (target.closest("#settings")) keepSettings();
  });

  Object.assign(nybble, {
    visitor: () => ({
      secret: secret.get(),
      chat: tabsChat.get(),
      systems: systems.get(),
      query: document.querySelector("#search input")?.value ?? "",
      ...nybble.picked(),
    }),

    arrive(old) {
      if (!secret.get()) secret.set(old?.secret ?? nybble.randomHex(32));
      // What was written on the first screen of a new tab is not meant for a chat that did not show.
      tabsChat.set(tabsChat.get() ?? (nybble.hasDraft() ? "" : (lastChat.get() ?? old?.chat ?? "")));
    },

    noteOpenChat(chat) {
      tabsChat.set(chat);
      lastChat.set(chat);
    },

    keptSettings: (usual) => settings.get() ?? usual,
    keepSettings,
    forgetSystem() {
      if (tabsChat.get()) systems.set({ ...systems.get(), [tabsChat.get()]: undefined });
    },
  });
})();
