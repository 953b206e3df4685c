document.addEventListener("click", async ({ target }) => {
  if (!target.matches("#api [data-copy]")) return;
  await navigator.clipboard.writeText(document.querySelector("#api code").textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});
