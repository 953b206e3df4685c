// The images of the message that is being written. Each is uploaded at once, so that a refusal comes at once.
(() => {
  let attached = []; // each has a promise of its id, which is null if the server refused it
  const part = (name) => document.querySelector(`#attachments .ny-${name}`);
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

  const remove = (entry) => {
    attached = attached.filter((other) => other !== entry);
    entry.item.remove();
  };

  const upload = async (file) => {
    const reply = await fetch(`attach?name=${encodeURIComponent(file.name)}`, { method: "POST", body: file }).catch(() => {
      throw new Error(`${file.name} did not reach the server. It may be too large.`);
    });
    const answer = await reply.json();
    if (!reply.ok) throw new Error(answer.error.message);
    return answer;
  };

  const attach = (files) => {
    part("refusals").replaceChildren();
    for (const file of files) {
      const image = make("img", { alt: file.name, className: "ny-waiting" });
      const button = make("button", { type: "button", textContent: "×" });
      button.setAttribute("aria-label", `Remove ${file.name}`);
      const entry = { item: make("li") };
      entry.item.append(image, button);
      button.addEventListener("click", () => {
        remove(entry);
        part("button").focus();
      });
      entry.uploaded = Promise.all(attached.map((earlier) => earlier.uploaded))
        .then(() => upload(file))
        .then(({ id, preview }) => {
          Object.assign(image, { src: preview, className: "" });
          return (entry.id = id);
        })
        .catch((error) => {
          remove(entry);
          part("refusals").append(make("div", { textContent: error.message }));
          return null;
        });
      attached.push(entry);
      part("previews").append(entry.item);
    }
  };

  const hasFiles = ({ target, dataTransfer }) => target.closest?.("#chat") && dataTransfer.types.includes("Files");
  document.addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
  document.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    attach(event.dataTransfer.files);
  });
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs copy a picture of a text beside the text.
    const isText = types.includes("text/plain") && types.includes("text/html");
    const isInChat = event.target === document.body || event.target.closest?.("#chat-main");
    if (!files.length || isText || !isInChat || !document.getElementById("chat")?.offsetParent) return;
    event.preventDefault();
    attach(files);
  });
  document.addEventListener("click", ({ target }) => {
    if (target === part("button")) part("files").click();
  });
  document.addEventListener("change", ({ target }) => {
    if (target !== part("files")) return;
    attach([...target.files]);
    target.value = "";
    document.querySelector("#message textarea").focus();
  });

  Object.assign(window.nybble, {
    attached: () => Promise.all(attached.map((entry) => entry.uploaded)),
    detach(ids) {
      attached.filter((entry) => ids?.includes(entry.id)).forEach(remove);
      part("refusals").replaceChildren();
    },
  });
})();
