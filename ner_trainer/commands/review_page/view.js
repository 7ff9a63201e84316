// Showing one text of the review page, and selecting in it. Users' text only ever becomes a text node.

// ---- Showing a text

let current = 0,
  units = null; // the index of the text on show, and its words and characters
let chosen = null; // the entity that a type's key would retype
let cursor = null; // after an arrow key: the range that it selected, and the word or character at each end

const FIRST_HINT = "Select words, and press a type's key. Then press Enter.";
const counted = (count) => `${count.toLocaleString("en")} text${count === 1 ? "" : "s"}`;
const colour = (element, type) => element.style.setProperty("--hue", (250 + 137.5 * types.indexOf(type)) % 360);
const entityOf = new WeakMap(); // for each <mark>

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Make the tag that shows an entity's type. It has no text, so it never shifts the offsets of a selection. */
function tagOf([, , type]) {
  const tag = element("span", { className: "tag" });
  tag.dataset.type = type;
  return tag;
}

/** Fill a box with a text and a <mark> for each entity. One that crosses another is drawn in pieces. */
function draw(box, entities, rivals) {
  const { text, unlabelled } = itemAt(current),
    isDisputed = rivals ? lacks(rivals) : () => false;
  const missed = rivals?.filter((rival) => !entities.some((entity) => overlap(entity, rival))) ?? [];
  const ranges = [[0, text.length], ...entities, ...missed, ...unlabelled];
  const edges = [...new Set(ranges.flatMap(([start, end]) => [start, end]))].sort((a, b) => a - b);
  // A browser breaks no line at a lone CR, and selects across CRLF. Each stand-in is as long, so the offsets hold.
  const shown = text.replace(/\r(?![\r\n])/g, "\n").replaceAll("\r", " ");
  const root = document.createDocumentFragment(),
    open = [];
  let active = [],
    next = 0;
  for (let at = 1; at < edges.length; at++) {
    const piece = [edges[at - 1], edges[at]];
    active = active.filter((entity) => entity[1] > piece[0]);
    while (entities[next]?.[0] === piece[0]) active.push(entities[next++]);
    const changed = open.findIndex((mark, depth) => entityOf.get(mark) !== active[depth]);
    if (changed >= 0) open.length = changed;
    for (const entity of active.slice(open.length)) {
      const mark = element("mark", { className: isDisputed(entity) ? "disputed" : "" });
      colour(mark, entity[2]);
      entityOf.set(mark, entity);
      (open.at(-1) ?? root).append(mark);
      open.push(mark);
    }
    const words = shown.slice(...piece);
    const kinds = Object.entries({ missed, unlabelled }).filter(([, spans]) =>
      spans.some((span) => holds(span, piece)),
    );
    const className = kinds.map(([name]) => name).join(" ");
    (open.at(-1) ?? root).append(className ? element("span", { className }, words) : words);
    for (const mark of open.filter((mark) => entityOf.get(mark)[1] === piece[1]))
      mark.append(tagOf(entityOf.get(mark)));
  }
  box.replaceChildren(root);
}

/** Name the entities that `others` lacks. In a long text, the disputes would otherwise have to be searched for. */
function listChanges(verb, entities, others) {
  const names = entities
    .filter(lacks(others))
    .flatMap(([start, end, type], at) => [
      at ? ", " : `The model ${verb} `,
      element("strong", {}, element("bdi", {}, items[current].text.slice(start, end))),
      element("small", {}, ` ${type}`),
    ]);
  return names.length ? [...names, ". "] : [];
}

function show() {
  const { model, place = "", unlabelled, other_copies: copies } = itemAt(current);
  const entities = entitiesOf(current),
    unknown = unknownTypes(current);
  draw(textBox, entities, model);
  if (model) {
    draw(byId("model"), model, entities);
    byId("changes").replaceChildren(...listChanges("adds", model, entities), ...listChanges("drops", entities, model));
  }
  for (const id of ["changes", "dispute", "keep", "take"]) byId(id).hidden = !model;
  byId("accept").classList.toggle("primary", !model);
  byId("position").value = current + 1;
  byId("reviewed").checked = isReviewed(current);
  byId("place").textContent = place;
  byId("note").textContent = [
    unlabelled.length && "Nobody has labelled the words in italics. They stay unknown, but for entities that you add.",
    unknown.length && `Nobody has looked for ${unknown.join(", ")} here, and that stays unknown.`,
    outstanding(current).length &&
      `This text was reviewed without ${outstanding(current).join(", ")}. Look for that too, and press Enter.`,
    copies &&
      `The data also has this text with other labels (copies: ${copies}). Your verdict replaces those too. To leave them, press N.`,
    anyOverlap(entities) && "Some entities overlap here. To learn both, train with --head spans.",
  ]
    .filter(Boolean)
    .join(" ");
  showProgress();
  choose(null);
}

function showProgress() {
  const done = indices().filter(isDone).length,
    unsaved = indices().filter(isUnsaved).length;
  Object.assign(byId("progress"), { max: items.length, value: done });
  const total = items.length.toLocaleString("en"),
    rest = unsaved ? `, ${unsaved.toLocaleString("en")} unsaved` : "";
  byId("count").textContent = `${done.toLocaleString("en")} of ${total} reviewed${rest}`;
  const disabled = {
    undo: !undoable.length,
    redo: !redoable.length,
    previous: !current,
    next: current === items.length - 1,
  };
  for (const id in disabled) byId(id).disabled = disabled[id];
  if (done === items.length && unsaved) say("Every text is reviewed. Press S to save them.");
  else if (isUnfinished(current)) say("Press Enter when this text's labels are right. Only then is it saved.", false);
  else say(describeUnfinished() || (done || items[current].model ? "" : FIRST_HINT), false);
}

function describeUnfinished() {
  const unfinished = indices().filter(isUnfinished);
  const which = `${counted(unfinished.length)}, the first being text ${unfinished[0] + 1}`;
  return unfinished.length ? ` Edited but not marked as reviewed, and so not saved: ${which}.` : "";
}

function say(message, isUrgent = true) {
  Object.assign(byId("status"), { textContent: message, className: isUrgent ? "urgent" : "" });
}

function goTo(index) {
  if (!items[index]) return;
  if (index !== current || !units) {
    current = index;
    units = segment(items[index].text);
    document.querySelector("main").scrollTop = 0;
  }
  keep("position", items[index].key);
  show();
  textBox.focus({ preventScroll: true });
}

function goToTyped() {
  const index = byId("position").value - 1;
  goTo(items[index] ? index : current);
}

// ---- Selecting

/** Return the offset in the text of a place in the document. One before the text is 0, and one after it its end. */
function offsetAt(node, offset) {
  const range = new Range();
  range.selectNodeContents(textBox);
  const side = range.comparePoint(node, offset);
  if (side === 0) range.setEnd(node, offset);
  return side < 0 ? 0 : range.toString().length;
}

/** Return the text node and the offset in it at which a range of the text starts or ends. */
function placeOf(offset, isEnd) {
  const walker = document.createTreeWalker(textBox, NodeFilter.SHOW_TEXT);
  while (walker.nextNode() && offset >= walker.currentNode.length + isEnd) offset -= walker.currentNode.length;
  return [walker.currentNode, offset];
}

function domRange([start, end]) {
  const range = new Range();
  range.setStart(...placeOf(start, false));
  range.setEnd(...placeOf(end, true));
  return range;
}

/** Return the range of the text that is selected, which is empty after a click, or null. */
function selected() {
  const range = getSelection().rangeCount ? getSelection().getRangeAt(0) : null;
  if (!range?.intersectsNode(textBox)) return null;
  return [offsetAt(range.startContainer, range.startOffset), offsetAt(range.endContainer, range.endOffset)];
}

function reveal(range) {
  const main = document.querySelector("main"),
    view = main.getBoundingClientRect();
  const { top, bottom } = domRange(range).getBoundingClientRect();
  if (top < view.top || bottom > view.bottom) main.scrollTop += top - (view.top + view.bottom) / 2;
}

/** Make an entity the one that keys act on, or with null none. The arrows go on from there. */
function choose(entity) {
  chosen = entity;
  cursor = null;
  if (entity) getSelection().collapse(...placeOf(entity[1], true));
  for (const mark of textBox.querySelectorAll("mark"))
    mark.classList.toggle("chosen", same(entityOf.get(mark), entity));
}

/** Choose the next or the previous entity. Return false if there is none, so that Tab leaves the text. */
function chooseNext(step) {
  const entities = entitiesOf(current),
    at = entities.findIndex((entity) => same(entity, chosen));
  const [start] = selected() ?? [0],
    following = entities.findIndex((entity) => entity[1] > start);
  const entity = entities[at >= 0 ? at + step : (following < 0 ? entities.length : following) - (step < 0)];
  choose(entity ?? null);
  if (entity) reveal(entity);
  else getSelection().removeAllRanges();
  return Boolean(entity);
}

/** Return the word that stands nearest to `from` in the line above or below it. */
function inNextLine(from, step, among) {
  const { left, top, height } = domRange(from).getBoundingClientRect();
  let best = null;
  for (let at = among.findIndex((unit) => unit[1] > from[0]) + step; among[at]; at += step) {
    const box = domRange(among[at]).getBoundingClientRect(),
      distance = Math.abs(box.left - left);
    if (best && Math.abs(box.top - best.top) > height / 2) break;
    if (Math.abs(box.top - top) > height / 2 && !(best?.distance <= distance)) best = { at, distance, top: box.top };
  }
  return among[best?.at];
}

/** Select the next word or character in the direction of a key, or extend the selection to it. */
function move(key, extend, byCharacter) {
  const among = byCharacter ? units.characters : units.words,
    range = chosen ?? selected();
  const forward = getComputedStyle(textBox).direction === "rtl" ? "ArrowLeft" : "ArrowRight";
  const isOurs = cursor && same(cursor.range, range),
    isForward = [forward, "ArrowDown"].includes(key);
  const from = (isOurs ? cursor.head : range) ?? [0, 0];
  let head;
  if (key === "Home" || key === "End") head = among.at(key === "Home" ? 0 : -1);
  else if (key === "ArrowUp" || key === "ArrowDown") head = range && inNextLine(from, isForward ? 1 : -1, units.words);
  // From a whole word, a step by character goes into that word: to its first character, or to its last.
  else if (byCharacter && !cursor?.byCharacter && from[0] < from[1])
    head = among[isForward ? "find" : "findLast"]((unit) => overlap(unit, from));
  else head = isForward ? among.find((unit) => unit[1] > from[1]) : among.findLast((unit) => unit[0] < from[0]);
  head ??= isOurs ? cursor.head : (among.find((unit) => unit[1] > from[0]) ?? among.at(-1));
  let anchor = (extend && (isOurs ? cursor.anchor : range)) || head;
  if (byCharacter && extend) anchor = among.find((unit) => overlap(unit, anchor)) ?? head;
  const whole = [Math.min(anchor[0], head[0]), Math.max(anchor[1], head[1])];
  choose(null);
  getSelection().removeAllRanges();
  getSelection().addRange(domRange(whole));
  cursor = { range: whole, anchor, head, byCharacter };
  reveal(head);
}
