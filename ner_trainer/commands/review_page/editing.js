// What the review page's keys and buttons do, and how the page starts.

// ---- Editing

/** Add an entity, in place of each other that overlaps it and that `mayStay` rejects. Return those. */
function add(entity, mayStay) {
  const replaced = entitiesOf(current).filter(
    (other) => same(other, entity) || (overlap(other, entity) && !mayStay(other)),
  );
  change({ entities: [...entitiesOf(current).filter(lacks(replaced)), entity] });
  show();
  choose(entity);
  textBox.focus({ preventScroll: true });
  return replaced;
}

/** Give a type to the selection or else to the chosen entity. Unless `exact`, the selection grows to whole words. */
function label(type, exact) {
  const range = selected();
  if (!range || range[0] === range[1]) {
    return chosen ? add([chosen[0], chosen[1], type], lacks([chosen])) : say("Select some words first.");
  }
  const isByCharacter = cursor?.byCharacter && same(cursor.range, range);
  const snapped = snap(range, exact || isByCharacter ? units.characters : units.words);
  if (!snapped) return say("Select some words first.");
  const isNested = (other) => holds(other, snapped) !== holds(snapped, other);
  const [lost] = add([...snapped, type], (other) => byId("nest").checked && isNested(other)).filter(isNested);
  if (lost)
    say(
      `That replaced “${items[current].text.slice(lost[0], lost[1])}” (${lost[2]}). To keep both, press Z and then X, and mark it again.`,
      false,
    );
}

/** Delete the chosen entity, or those inside the selection, or else the innermost that it touches. */
function remove() {
  const range = selected(),
    entities = entitiesOf(current);
  let doomed = [chosen];
  if (range && range[0] < range[1]) {
    doomed = entities.filter((entity) => holds(range, entity));
    if (!doomed.length) doomed = [entities.findLast((entity) => overlap(entity, range))];
  }
  if (!doomed[0]) return say("Choose an entity first: click it, or press Tab.");
  change({ entities: entities.filter(lacks(doomed)) });
  show();
  getSelection().collapse(...placeOf(doomed[0][0], false));
}

/** Mark the text as reviewed with these entities, and go on to the next one that is not. */
function accept(entities) {
  if (!entities) return;
  change({ entities, reviewed: typesId });
  const waiting = indices().filter((index) => !isDone(index));
  goTo(waiting.find((index) => index > current) ?? waiting[0] ?? current);
}

/** Accept the labels as they stand. Straight after taking the model's, go back to those of the data. */
function keepMine() {
  const { model, entities } = itemAt(current);
  accept(model && (taken.has(current) ? entities : entitiesOf(current)));
}

function takeTheModels() {
  const index = current;
  accept(itemAt(index).model);
  taken.add(index);
}

function toggleNesting() {
  keep("nest", !(kept.get("nest") ?? hasOverlaps));
  byId("nest").checked = kept.get("nest");
  textBox.focus({ preventScroll: true });
}

const ACTIONS = {
  accept: () => accept(entitiesOf(current)),
  keep: keepMine,
  take: takeTheModels,
  nest: toggleNesting,
  reviewed: () => (change({ reviewed: !isReviewed(current) && typesId }), goTo(current)),
  undo: () => restore(undoable, redoable),
  redo: () => restore(redoable, undoable),
  previous: () => goTo(current - 1),
  next: () => goTo(current + 1),
  remove,
  save,
};
const COMMANDS = {
  enter: "accept",
  k: "keep",
  m: "take",
  r: "reviewed",
  z: "undo",
  y: "redo",
  s: "save",
  x: "nest",
  b: "previous",
  n: "next",
  backspace: "remove",
  delete: "remove",
};
const MAY_REPEAT = ["previous", "next", "undo", "redo"]; // a key that is held down must not pass unread texts as reviewed

/** Name the key that was pressed. Digits, and letters on a layout that is not Latin, go by their place. */
function keyOf({ key, code }) {
  if (/^Digit\d$/.test(code)) return code.at(-1);
  return (/^Key[A-Z]$/.test(code) && !/^[a-z]$/i.test(key) ? code.at(-1) : key).toLowerCase();
}

/** Act on a key. Return false if it is not one of the page's, so that the browser gets it. */
function press(event) {
  const key = keyOf(event),
    { shiftKey, altKey, target } = event,
    control = event.ctrlKey || event.metaKey;
  const isOnText = target === textBox || target === document.body;
  const isOnPosition = target === byId("position"),
    leaves = ["enter", "escape"].includes(key);
  if (isOnPosition ? !leaves : key === "enter" && !isOnText && target.type !== "checkbox") return false;
  if (isOnPosition) goToTyped();
  else if (/^(arrow\w+|home|end)$/.test(key) && !event.metaKey) move(event.key, shiftKey, altKey || control);
  else if (control && !["z", "y", "s"].includes(key)) return false;
  else if (key === "tab") return isOnText && chooseNext(shiftKey ? -1 : 1);
  else if (key === "escape") (getSelection().removeAllRanges(), choose(null), textBox.focus({ preventScroll: true }));
  else if (event.key === "?") byId("help").open = !byId("help").open;
  else if (key.length === 1 && types[TYPE_KEYS.indexOf(key)]) label(types[TYPE_KEYS.indexOf(key)], shiftKey || altKey);
  else if (altKey || !Object.hasOwn(COMMANDS, key)) return false;
  else if (!event.repeat || MAY_REPEAT.includes(COMMANDS[key]))
    ACTIONS[key === "z" && shiftKey ? "redo" : COMMANDS[key]]();
  return true;
}

// ---- Starting

document.addEventListener("keydown", (event) => press(event) && event.preventDefault());
// A click on a button must leave the selection and the focus in the text.
document.addEventListener("mousedown", (event) => event.target.closest("button, summary") && event.preventDefault());
for (const id in ACTIONS) byId(id).addEventListener("click", ACTIONS[id]);
for (const [number, type] of types.entries()) {
  const key = TYPE_KEYS[number] ? [element("kbd", {}, TYPE_KEYS[number].toUpperCase()), " "] : [];
  const button = element(
    "button",
    { onclick: (event) => label(type, event.shiftKey || event.altKey) },
    ...key,
    element("bdi", {}, type),
  );
  colour(button, type);
  byId("types").append(button);
}
textBox.addEventListener("click", ({ target }) => {
  choose(getSelection().isCollapsed ? (entityOf.get(target.closest("mark")) ?? null) : null);
});
byId("model").addEventListener("click", ({ target }) => {
  const entity = entityOf.get(target.closest("mark"));
  if (entity) add(entity, (other) => !lacks(itemAt(current).model)(other));
});
byId("position").addEventListener("change", goToTyped);
addEventListener("beforeunload", (event) => {
  if (indices().some((index) => isUnsaved(index) || isUnfinished(index))) event.preventDefault();
});
addEventListener("storage", ({ key, newValue }) => {
  // the same page, in another tab
  recall(key, newValue);
  key === STORAGE_PREFIX + items[current].key ? show() : showProgress();
});

try {
  for (const [key, json] of Object.entries(localStorage)) recall(key, json);
} catch {
  byId("no-storage").hidden = false;
}
keep(`types.${typesId}`, types);
const hasOverlaps = items.some(({ entities, model }) => anyOverlap(entities) || anyOverlap(model ?? []));
byId("nest").checked = kept.get("nest") ?? hasOverlaps;
byId("position").max = items.length;
byId("total").textContent = items.length.toLocaleString("en");
byId("help").open = !indices().some(isReviewed);
goTo(
  Math.max(
    0,
    items.findIndex(({ key }) => key === kept.get("position")),
  ),
);
