// Which model or adapter answers, and whether it thinks. With none picked, it is the server's current model.
(() => {
  const [models, thinking] = ["model", "thinking"].map((id) => document.getElementById(id));
  const picked = nybble.stored(sessionStorage, "nybble-model-1", ""); // a new tab begins with what is being served
  const thinks = nybble.stored(localStorage, "nybble-thinking-1", "auto");
  let choices = [];
  let seen = null;

  const show = () => {
    const choice = choices.find(({ name }) => name === picked.get()) ?? choices.find((other) => other.is_current);
    models.value = choice?.name;
    models.hidden = !choice;
    thinking.value = thinks.get();
    thinking.hidden = !choice || choice.reasons === false;
  };

  const refresh = async () => {
    const listed = await nybble.fetchJson("ui/models");
    if (!listed || JSON.stringify(listed) === JSON.stringify(choices)) return;
    choices = listed;
    const groups = [...new Set(choices.map(({ group }) => group))].map((label) => {
      const own = choices.filter(({ group }) => group === label);
      return nybble.make("optgroup", { label }, ...own.map((choice) => new Option(choice.label, choice.name)));
    });
    models.replaceChildren(...groups);
    if (!choices.some(({ name }) => name === picked.get())) picked.set("");
    show();
  };

  const pick = (name) => {
    picked.set(name);
    show();
  };
  models.addEventListener("change", () => pick(models.value));
  thinking.addEventListener("change", () => thinks.set(thinking.value));
  for (const kind of ["focus", "pointerenter"]) models.addEventListener(kind, refresh);
  addEventListener("storage", show);
  document.addEventListener("status", ({ detail }) => {
    const now = detail && JSON.stringify(detail.models);
    if (now && now !== seen) refresh();
    seen = now;
  });

  Object.assign(nybble, {
    picked: () => ({ model: picked.get(), thinking: { on: true, off: false }[thinks.get()] ?? null }),
    pickCurrentModel: () => pick(""),
  });
})();
