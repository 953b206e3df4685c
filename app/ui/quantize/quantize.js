Object.assign(window.nybble, {
  // The form's values, with what became of the chosen file in the place of the last. uploads.py reads that.
  async withCalibrationFile(...values) {
    const chooser = document.querySelector("#text-file input");
    const file = chooser?.offsetParent && chooser.files[0];
    let sent = file ? { size: file.size } : null;
    if (file && file.size <= Number(chooser.dataset.maxBytes)) {
      sent = await fetch(`attach/calibration?name=${encodeURIComponent(file.name)}`, { method: "POST", body: file })
        .then((reply) => (reply.ok ? reply.json() : sent))
        .catch(() => sent);
    }
    return [...values.slice(0, -1), sent];
  },
});

// On a phone, the jobs and the report lie below the form.
document.addEventListener("click", ({ target }) => {
  const shown = target.matches("#start-job") ? "jobs" : target.matches("#jobs [data-action=report]") && "report";
  if (shown) setTimeout(() => document.getElementById(shown).scrollIntoView({ block: "nearest", behavior: "smooth" }), 400);
});
