// The message box. A message stays in its outbox, through reloads too, until the server has taken or refused it.
// It has an id, so to send it twice does no harm.
(() => {
  const SETTLE_MS = 3000; // Gradio reloads the page within 2 s of a reconnection, which would stop a new answer
  const MAX_TRIES = 3;
  const MAX_CHARACTERS = 1e6; // as in room.py. Much more would not fit the browser's storage
  const { make, attachments } = nybble;
  const ids = ["composer", "outbox", "refusals", "send", "stop"];
  const [form, list, refusals, sendButton, stopButton] = ids.map((id) => document.getElementById(id));
  const box = form.querySelector("textarea");
  const kept = nybble.stored(sessionStorage, "nybble-draft-1", { text: "", outbox: [] });
  let { outbox } = kept.get();
  let trigger = null; // Gradio's, once its tabs are here
  let [inFlight, lastSent] = [null, null];
  let isChecking = false;
  let isAnswering = false;
  let awayAt = -Infinity;

  const isAway = () => performance.now() < awayAt + SETTLE_MS;
  const isTooLong = () => box.value.length > MAX_CHARACTERS && [...box.value].length > MAX_CHARACTERS;
  const hasText = () => !!(box.value.trim() || attachments.get().length);

  const waitingFor = () => {
    if (isAway()) return "Sent once the server answers";
    if (!trigger) return "Sent once the page has loaded";
    return isAnswering ? "Sent after this answer" : "Sending…";
  };

  const drawn = (message) => {
    const edit = make("button", { type: "button", hidden: message === inFlight }, "Take back");
    edit.addEventListener("click", () => takeBack([message]));
    const text = message.text.slice(0, 200) || message.files[0].name;
    return make("li", {}, make("q", {}, text), make("span", { className: "ny-dim" }), edit);
  };

  const showBox = () => {
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight}px`;
    const hadFocus = [sendButton, stopButton].includes(document.activeElement);
    [sendButton.hidden, stopButton.hidden] = [isAnswering, !isAnswering];
    if (hadFocus && document.activeElement.hidden) (isAnswering ? stopButton : sendButton).focus();
    // After a reload, an upload that was under way counts as refused.
    const withoutPreviews = (message) => ({ ...message, files: message.files.map(({ id, name }) => ({ id, name, refusal: !id })) });
    kept.set({ text: isTooLong() ? "" : box.value, outbox: outbox.map(withoutPreviews) });
  };

  const showWait = () => list.querySelectorAll("span").forEach((note) => (note.textContent = waitingFor()));

  const show = () => {
    list.replaceChildren(...outbox.map(drawn));
    showWait();
    showBox();
  };

  const takeBack = (messages) => {
    outbox = outbox.filter((message) => !messages.includes(message));
    box.value = [...messages.map(({ text }) => text), box.value].filter(Boolean).join("\n\n");
    attachments.set([...messages.flatMap(({ files }) => files.filter(({ refusal }) => !refusal)), ...attachments.get()]);
    show();
    if (messages.length) box.focus();
  };

  const canSend = () => outbox.length && trigger && !inFlight && !isAnswering && !isAway();

  const sendNext = async () => {
    if (isChecking || !canSend()) return;
    isChecking = true;
    await attachments.uploaded();
    await nybble.checkStatus(); // a request of Gradio's that fails makes it show an error and reload the page
    isChecking = false;
    if (!canSend()) return;
    const [message] = outbox;
    if (message.files.every(({ id }) => id) && message.tries++ < MAX_TRIES) {
      inFlight = lastSent = message;
      show();
      return trigger("submit", { id: message.id, text: message.text, uploads: message.files.map(({ id }) => id) });
    }
    if (!refusals.firstChild) nybble.refuse("This message could not be sent. Try again.");
    takeBack(outbox);
  };

  const noteFailure = () => {
    awayAt = performance.now();
    inFlight = null;
  };

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!hasText()) return;
    nybble.clearRefusals();
    if (isTooLong()) return nybble.refuse(`A message may have ${MAX_CHARACTERS.toLocaleString("en")} characters.`);
    outbox.push({ id: nybble.randomHex(16), text: box.value, files: attachments.get(), tries: 0 });
    box.value = "";
    attachments.set([]);
    sendNext();
    show();
  });
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  box.addEventListener("input", showBox);
  stopButton.addEventListener("click", () => trigger("stop"));
  document.addEventListener("status", ({ detail }) => {
    if (!detail) noteFailure();
    showWait();
    sendNext();
  });

  // Gradio follows an answer only from there.
  const showEndOfChat = () => requestAnimationFrame(() => document.querySelector("#history [role=log]")?.scrollTo(0, 1e9));

  const dock = (slot) => {
    const hadFocus = form.contains(document.activeElement) ? document.activeElement : null;
    document.querySelector("gradio-app").inert = false;
    slot.element.append(form);
    document.getElementById("first-screen").remove();
    hadFocus?.focus();
    trigger = slot.trigger;
  };

  Object.assign(nybble, {
    hasDraft: () => hasText() || outbox.length > 0,
    refuse: (reason) => refusals.append(make("div", {}, reason)),
    clearRefusals: () => refusals.replaceChildren(),
    noteFailure,

    // What waits is not meant for another chat. What is on its way comes back too, since it may never arrive.
    leaveChat() {
      inFlight = lastSent = null;
      takeBack(outbox);
      document.getElementById("chat").classList.remove("ny-listing");
      if (matchMedia("(hover: hover)").matches) box.focus(); // on a phone, the keyboard would cover the chat
    },

    // The server's word on the open chat: see `ChatState` in tab.py.
    follow(state) {
      if (!state) return;
      if (!trigger) dock(nybble.composerSlot);
      if (state.chat !== nybble.visitor().chat || (state.is_answering && !isAnswering)) showEndOfChat();
      nybble.noteOpenChat(state.chat);
      isAnswering = state.is_answering;
      if (lastSent?.id === state.message) {
        outbox = outbox.filter((message) => message !== lastSent);
        if (state.refusal) {
          nybble.refuse(state.refusal);
          takeBack([lastSent, ...outbox]);
        } else nybble.forgetSystem();
        inFlight = lastSent = null;
      }
      sendNext();
      show();
    },
  });

  box.value = kept.get().text + box.value;
  show();
})();
