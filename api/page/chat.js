// The conversation on the screen: its turns, what can be done with each, and the list of all.

const SAVE_MILLISECONDS = 1000;  // how often a reply is saved while it grows
let chat, turns, running = null;  // `chat.leaf` is the last turn of the branch that is shown

function childrenOf(id) {
  return [...turns.values()].filter(turn => turn.parent === id).sort((a, b) => a.id < b.id ? -1 : 1);
}

function branchTo(id) {
  const branch = [];
  for (let turn; (turn = turns.get(id)); id = turn.parent) branch.unshift(turn);
  return branch;
}

function addTurn(parent, fields) {
  const turn = {id: `${chat.id}/${newId()}`, chat: chat.id, parent, text: "", images: [], ...fields};
  turns.set(turn.id, turn);
  chat.leaf = turn.id;
  return turn;
}

function button(label, onclick, properties = {}) {
  return element("button", {type: "button", onclick, ...properties}, [label]);
}

function following(change) {
  const log = $("log"), atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function showTurns() {
  $("log").replaceChildren(...branchTo(chat.leaf).map(turn => turn.role === "user" ? question(turn) : reply(turn)));
}

function question(turn) {
  const pictures = turn.images.map(image => element("img", image));
  const article = element("article", {}, [element("div", {className: "user"}, [...pictures, turn.text])]);
  article.append(element("footer", {}, [...versions(turn), button("Edit", () => edit(turn, article))]));
  return article;
}

function reply(turn) {
  const thought = [element("summary", {}, ["Reasoning"]), element("div", {className: "thought"})];
  const actions = [element("span", {className: "note"}), ...versions(turn)];
  if (navigator.clipboard) actions.push(button("Copy", () => navigator.clipboard.writeText(turn.text)));
  actions.push(button("Regenerate", () => ask(turn.parent)));
  const parts = [element("details", {}, thought), element("div", {className: "text"}), element("footer", {}, actions)];
  return fillReply(element("article", {className: "assistant"}, parts), turn);
}

// Blocks that have not changed stay, so that what the reader has selected in them does too.
function fillReply(article, turn) {
  const text = article.querySelector(".text"), wanted = markdown(turn.text), shown = [...text.childNodes];
  const changed = wanted.findIndex((block, index) => !block.isEqualNode(shown[index] ?? null));
  const kept = changed < 0 ? wanted.length : changed;
  shown.slice(kept).forEach(block => block.remove());
  wanted.slice(kept).forEach(block => text.append(block));
  article.querySelector("details").hidden = !turn.thought;
  article.querySelector(".thought").textContent = turn.thought;
  article.querySelector(".note").textContent = turn.note;
  return article;
}

// The buttons that go between a turn's versions, if it has been edited or regenerated.
function versions(turn) {
  const siblings = childrenOf(turn.parent), index = siblings.indexOf(turn);
  const step = (label, ariaLabel, other) => button(label, () => {
    for (let later = other; later; later = childrenOf(later.id).at(-1)) chat.leaf = later.id;
    store.save(chat);
    showTurns();
  }, {ariaLabel, disabled: !other});
  return siblings.length === 1 ? [] : [
    step("‹", "Previous version", siblings[index - 1]),
    `${index + 1} / ${siblings.length}`,
    step("›", "Next version", siblings[index + 1]),
  ];
}

function edit(turn, article) {
  const box = element("textarea", {value: turn.text, ariaLabel: "Edited text", onkeydown: submitOnEnter});
  const form = element("form", {className: "editor"}, [
    box, button("Cancel", showTurns), element("button", {}, ["Save and send"]),
  ]);
  form.onsubmit = event => {
    event.preventDefault();
    if (box.value.trim() || turn.images.length) ask(turn.parent, {text: box.value.trim(), images: turn.images});
  };
  article.replaceChildren(form);
  box.focus();
}

function asMessage({role, text, images}) {
  const parts = images.map(({src}) => ({type: "image_url", image_url: {url: src}}));
  return {role, content: parts.length ? [...parts, {type: "text", text}] : text};
}

// Gets a reply to the turn `parent`, or to a new question after it. With no reply, all is as before.
async function ask(parent, asked, onStart) {
  if (running || !settingsAreValid()) return;
  onStart?.();
  const [own, ownTurns, leaf] = [chat, turns, chat.leaf];  // the reader may open another meanwhile
  const added = asked ? [addTurn(parent, {role: "user", ...asked})] : [];
  const system = $("system").value.trim(), history = branchTo(added[0]?.id ?? parent).map(asMessage);
  const answer = addTurn(added[0]?.id ?? parent, {role: "assistant", thought: "", note: "…"});
  added.push(answer);
  Object.assign(chat, {title: chat.title ?? (asked.text.slice(0, 80) || "A picture"), time: Date.now()});
  $("problem").textContent = "";
  setRunning(new AbortController());
  showTurns();
  $("log").scrollTop = $("log").scrollHeight;
  window.history.replaceState(null, "", `#${chat.id}`);
  store.save(own, ...added).then(showChats);

  const article = $("log").lastChild, draw = () => following(() => fillReply(article, answer));
  const saving = setInterval(() => store.save(own, answer), SAVE_MILLISECONDS);
  let frame;
  try {
    const messages = [...(system ? [{role: "system", content: system}] : []), ...history];
    await stream(messages, answer, () => { frame ??= requestAnimationFrame(() => { frame = null; draw(); }); });
    answer.isWhole = true;
  } catch (error) {
    answer.note += " · stopped";
    if (error.name !== "AbortError") $("problem").textContent = error.message;
  }
  clearInterval(saving);
  draw();
  if (own.isDeleted) {
    store.remove(own.id);
  } else if (answer.isWhole || answer.text || answer.thought) {
    store.save(own, answer);
  } else {
    added.forEach(turn => ownTurns.delete(turn.id));
    own.leaf = leaf;
    if (!leaf) delete own.title;
    (leaf ? store.removeTurns(own, added) : store.remove(own.id)).then(showChats);
    if (asked) restoreDraft(asked);
    if (own === chat) showTurns();
  }
  setRunning(null);
  if (answer.isWhole && !$("model").textContent) showModel();
}

async function stream(messages, answer, onChange) {
  const streamOptions = {include_usage: true, continuous_usage_stats: true};
  const body = JSON.stringify({messages, stream: true, stream_options: streamOptions, ...requestSettings()});
  const start = performance.now();
  const response = await call("v1/chat/completions", {method: "POST", body, signal: running.signal});
  let first;
  for await (const {choices: [choice], usage} of chunks(response)) {
    if (!choice || !usage.completion_tokens) continue;
    const now = performance.now(), count = usage.completion_tokens;
    first ??= now;
    answer.text += choice.delta.content ?? "";
    answer.thought += choice.delta.reasoning ?? "";
    answer.note = [
      `${count} token${count === 1 ? "" : "s"}`,
      now > first && `${(1000 * (count - 1) / (now - first)).toFixed(1)} tokens/s`,
      `first after ${((first - start) / 1000).toFixed(2)} s`,
      choice.finish_reason === "length" && "cut off at the limit",
    ].filter(Boolean).join(" · ");
    onChange();
  }
}

function setDraft(text) {
  $("prompt").value = text;
  remembered("prompt", text);
}

function restoreDraft({text, images}) {
  setDraft([text, $("prompt").value].filter(Boolean).join("\n\n"));
  images.forEach(addThumbnail);
}

function setRunning(controller) {
  running = controller;
  $("log").ariaBusy = $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

async function showChats() {
  const all = (await store.chats()).sort((a, b) => b.time - a.time);
  $("chats").replaceChildren(...all.map(({id, title}) => element("li", {}, [
    element("a", {href: `#${id}`, title, ariaCurrent: id === chat.id ? "page" : null}, [title]),
    button("×", () => removeChat(id, title), {ariaLabel: `Delete ${title}`}),
  ])));
}

async function removeChat(id, title) {
  if (!confirm(`Delete “${title}”? This cannot be undone.`)) return;
  if (id === chat.id) {
    chat.isDeleted = true;
    newChat();
  }
  await store.remove(id);
  showChats();
}

function showChat(own, ownTurns) {
  running?.abort();
  [chat, turns] = [own, new Map(ownTurns.map(turn => [turn.id, turn]))];
  for (const turn of ownTurns) {  // a reload may have cut a reply short
    if (turn.note && !turn.isWhole && !turn.note.endsWith("stopped")) turn.note += " · stopped";
  }
  $("menu").ariaExpanded = false;
  showTurns();
  showChats();
  $("log").scrollTop = $("log").scrollHeight;
}

function newChat() {
  if (location.hash) window.history.pushState(null, "", location.pathname);
  showChat({id: newId(), leaf: null}, []);
  $("prompt").focus();
}

// The address names the conversation, so that a reload and the Back button find it.
async function openChat() {
  const found = (await store.chats()).find(({id}) => `#${id}` === location.hash);
  if (found) showChat(found, await store.turns(found.id));
  else if (chat.leaf) showChat({id: newId(), leaf: null}, []);
}

function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

$("composer").onsubmit = event => {
  event.preventDefault();
  const asked = {text: $("prompt").value.trim(), images: attachedPictures()};
  if (!asked.text && !asked.images.length) return;
  ask(chat.leaf, asked, () => { setDraft(""); $("attached").replaceChildren(); });
};
$("prompt").onkeydown = submitOnEnter;
$("stop").onclick = () => { running?.abort(); $("prompt").focus(); };
$("clear").onclick = () => { $("problem").textContent = ""; newChat(); };
$("menu").onclick = () => { $("menu").ariaExpanded = $("menu").ariaExpanded !== "true"; };
window.onhashchange = openChat;
document.onvisibilitychange = showChats;  // another tab may have changed the list
showChat({id: newId(), leaf: null}, []);
if (location.hash) openChat();
