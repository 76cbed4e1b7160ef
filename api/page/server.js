// Calls the server, and says in plain words what went wrong.

const ROOT = location.origin + location.pathname.replace(/\/*$/, "/");
const UNREACHABLE = "The server cannot be reached. Check that it is running, and try again.";

async function call(path, options = {}) {
  const key = $("key").validity.valid ? $("key").value.trim() : "";
  const headers = {"Content-Type": "application/json", ...(key && {"x-api-key": key})};
  const response = await fetch(ROOT + path, {...options, headers}).catch(error => {
    throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    showSettings(true);
    throw new Error(key
      ? "The server does not accept that API key. Check it under Settings."
      : "This server needs an API key. Enter it under Settings.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(explain(response.status, body?.error));
}

function explain(status, error) {
  if (error?.code === "context_length_exceeded") {
    return "This conversation is too long for the model. Shorten the message, or start a new chat.";
  }
  if (status === 413) return "This conversation is too large to send. Start a new chat, with fewer pictures.";
  if (status === 429) return "The server is busy. Try again in a moment.";
  if (error?.message) return `The server could not answer: ${error.message}.`;
  return status > 500 ? UNREACHABLE : `The server answered with status ${status}.`;
}

async function* chunks(response) {
  const lost = new Error("The connection to the server was lost before the reply ended.");
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(error => { throw error.name === "AbortError" ? error : lost; });
  for (let rest = "", piece; !(piece = await read()).done;) {
    const events = (rest + piece.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter(own => own.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(explain(500, chunk.error));
      yield chunk;
    }
  }
  throw lost;
}
