// Shows an action's confirmation page in a dialog. The dialog is outside the part of the page that is kept live.

import { Refusal, parse } from "./requests.js";

export function offerConfirmations(dialog) {
  let latest = 0;

  function showText(text) {
    dialog.replaceChildren(Object.assign(document.createElement("p"), { className: "card", textContent: text }));
  }

  async function open(url) {
    const number = ++latest;
    showText("Checking what this would do…");
    dialog.showModal();
    try {
      const response = await fetch(url);
      if (!response.headers.get("Content-Type")?.includes("html")) throw await Refusal.of(response);
      const page = parse(await response.text());
      if (number !== latest) return;
      dialog.replaceChildren(...page.querySelector("main").children);
      dialog.querySelector("[data-cancel]").focus();
    } catch (error) {
      if (number === latest) showText(`Nothing was done, because the cluster cannot be asked: ${error.message}`);
    }
  }

  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[data-confirm]");
    if (event.target === dialog || event.target.closest("dialog [data-cancel]")) dialog.close();
    else if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) open(link.href);
    else return;
    event.preventDefault();
  });

  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (form.matches("[data-confirm]")) {
      event.preventDefault();
      open(`${form.action}?${new URLSearchParams(new FormData(form))}`);
    } else if (form.method === "post") {
      if (form.ariaBusy) event.preventDefault(); // A second click must not repeat the action.
      form.ariaBusy = "true";
    }
  });

  // The Back button may bring a page back exactly as it was left.
  window.addEventListener("pageshow", () => {
    dialog.close();
    for (const form of document.forms) form.ariaBusy = null;
  });
}
