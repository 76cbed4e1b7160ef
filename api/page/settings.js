// The settings. Only valid ones are remembered, and the key only for as long as its tab is open.

const NUMBERS = ["temperature", "top_p", "max_tokens"];
const RULES = {
  temperature: "Give 0 or more.",
  top_p: "Give a number above 0, up to 1.",
  max_tokens: "Give a whole number, from 1.",
  key: "A key has no spaces or accents.",
};

// A browser may forbid storage, and the page must work all the same.
function remembered(id, value) {
  try {
    const storage = ["key", "prompt"].includes(id) ? sessionStorage : localStorage;
    return value === undefined ? storage.getItem(`jaxllm.${id}`) : storage.setItem(`jaxllm.${id}`, value);
  } catch {
    return null;
  }
}

function showSettings(shown) {
  $("settings").hidden = !shown;
  $("toggle").ariaExpanded = shown;
}

// Flags a wrong value at its field, and returns whether it is right.
function checkSetting(id) {
  const isValid = $(id).validity.valid;
  $(id).ariaInvalid = !isValid;
  $(`${id}-error`)?.replaceChildren(isValid ? "" : RULES[id]);
  return isValid;
}

function settingsAreValid() {
  const wrong = Object.keys(RULES).find(id => !checkSetting(id));
  if (wrong) {
    showSettings(true);
    $(wrong).focus();
  }
  return !wrong;
}

function requestSettings() {
  const numbers = NUMBERS.filter(id => $(id).value).map(id => [id, $(id).valueAsNumber]);
  return {model: $("adapter").value || null, ...Object.fromEntries(numbers)};
}

async function showModel() {
  try {
    const [model, ...others] = (await (await call("v1/models")).json()).data;
    const adapters = others.filter(entry => entry.parent), chosen = $("adapter").value;
    $("model").textContent = model.id;
    $("attach").hidden = !model.input_modalities.includes("image");
    const options = adapters.map(({id}) => new Option(id, id, false, id === chosen));
    $("adapter").replaceChildren(new Option("none", ""), ...options);
    $("adapters").hidden = !adapters.length;
  } catch (error) {
    $("problem").textContent = error.message;
  }
}

for (const id of Object.keys(RULES)) {
  $(id).setAttribute("aria-describedby", `${id}-error`);
  $(id).after(element("span", {id: `${id}-error`, className: "error"}));
}
for (const id of ["system", "theme", "key", "prompt", ...NUMBERS]) {
  $(id).value = remembered(id) ?? $(id).value;
  if (!$(id).validity.valid) $(id).value = "";
  $(id).addEventListener("input", () => checkSetting(id) && remembered(id, $(id).value));
}
($("theme").oninput = () => { document.documentElement.dataset.theme = $("theme").value; })();
$("toggle").onclick = () => showSettings($("settings").hidden);
$("key").onchange = () => { $("problem").textContent = ""; showModel(); };
showModel();
