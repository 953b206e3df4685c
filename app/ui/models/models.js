// Opens each dialog that `markup.question` draws, once. Any of its buttons closes it.
(() => {
  let asked = null;
  new MutationObserver(() => {
    const dialog = document.querySelector("#removal dialog");
    if (!dialog || dialog.dataset.asked === asked) return;
    asked = dialog.dataset.asked;
    dialog.showModal();
  }).observe(document.documentElement, { subtree: true, childList: true, attributeFilter: ["data-asked"] });

  document.addEventListener("click", ({ target }) => {
    if (!target.matches("#removal button")) return;
    target.closest("dialog").close();
    if (target.dataset.action) scrollTo({ top: 0, behavior: "smooth" }); // to what it has freed
  });
})();
