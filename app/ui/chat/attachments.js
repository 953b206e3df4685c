// The files of the message that is being written. Each is uploaded at once, so that a refusal comes at once.
(() => {
  const MAX_FILES = 32; // as in attachments.py, which counts only once they have all been uploaded
  const { make } = nybble;
  const [list, chooser] = ["attachments", "files"].map((id) => document.getElementById(id));
  const kept = nybble.stored(sessionStorage, "nybble-attachments-1", []);
  let attached = []; // each has a name, and once it is uploaded an id, or the reason why not
  let uploads = Promise.resolve();

  const show = (files) => {
    attached = files;
    list.replaceChildren(...files.map(drawn));
    kept.set(files.filter(({ id }) => id).map(({ id, name }) => ({ id, name })));
  };

  const drawn = (file) => {
    const remove = make("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "×");
    remove.addEventListener("click", () => {
      show(attached.filter((other) => other !== file));
      document.getElementById("attach").focus();
    });
    const face = file.preview ? make("img", { src: file.preview, alt: file.name }) : make("span", {}, file.name);
    return make("li", { title: file.name, ariaBusy: file.id ? null : "true" }, face, remove);
  };

  const upload = async (file, body) => {
    const query = new URLSearchParams({ name: file.name, model: nybble.picked().model });
    const answer = await fetch(`attach?${query}`, { method: "POST", body }).then((reply) => reply.json()).catch(() => null);
    if (answer?.id) Object.assign(file, answer);
    else nybble.refuse((file.refusal = answer?.error.message ?? `${file.name} did not reach the server. It may be a folder, or too large.`));
    show(attached.filter(({ refusal }) => !refusal));
  };

  const attach = (bodies) => {
    nybble.clearRefusals();
    if (attached.length + bodies.length > MAX_FILES) return nybble.refuse(`A message may have ${MAX_FILES} files.`);
    for (const body of bodies) {
      const file = { name: body.name };
      show([...attached, file]);
      uploads = uploads.then(() => upload(file, body));
    }
  };

  const isChatInView = () => !!document.getElementById("composer").offsetParent;
  const hasFiles = ({ dataTransfer }) => isChatInView() && dataTransfer.types.includes("Files");
  for (const kind of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(kind, (event) => {
      if (!hasFiles(event)) return;
      event.preventDefault();
      document.body.classList.toggle("ny-dropping", kind === "dragover");
      if (kind === "drop") attach([...event.dataTransfer.files]);
    });
  }
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs copy a picture of a text beside the text.
    const isText = types.includes("text/plain") && types.includes("text/html");
    if (!files.length || isText || !isChatInView()) return;
    event.preventDefault();
    attach([...files]);
  });
  document.getElementById("attach").addEventListener("click", () => chooser.click());
  chooser.addEventListener("change", () => {
    attach([...chooser.files]);
    chooser.value = "";
    document.querySelector("#message textarea").focus();
  });
  show(kept.get());

  nybble.attachments = { get: () => attached, set: show, uploaded: () => uploads };
})();
