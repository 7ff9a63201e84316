"use strict";
const form = document.querySelector("#examples form");
const typesIn = (cell) => Array.from(cell.querySelectorAll("small"), (type) => type.textContent);
const examples = Array.from(document.querySelectorAll("#examples tbody tr"), (row) => {
  const [kind, text, gold, predicted, , place] = row.cells;
  const searched = `${text.textContent} ${place.textContent}`.toLowerCase();
  return { row, kind: [kind.textContent], gold: typesIn(gold), predicted: typesIn(predicted), searched };
});
const choices = ["kind", "gold", "predicted"];

function filter() {
  const wanted = Object.fromEntries(new FormData(form));
  for (const example of examples) {
    const chosen = choices.every((name) => !wanted[name] || example[name].includes(wanted[name]));
    example.row.hidden = !(chosen && example.searched.includes(wanted.text.trim().toLowerCase()));
  }
  const shown = examples.filter(({ row }) => !row.hidden).length;
  form.querySelector("[role=status]").textContent = `${shown} of ${examples.length}`;
}

for (const link of document.querySelectorAll("a[data-kind]")) {
  link.addEventListener("click", () => {
    form.reset();
    for (const name of choices) form.elements[name].value = link.dataset[name] ?? "";
  });
}
form.addEventListener("input", filter);
form.addEventListener("change", filter);
form.addEventListener("reset", () => setTimeout(filter)); // the fields change after this event
form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("pageshow", filter); // by then a reload has restored the fields
form.hidden = false;
