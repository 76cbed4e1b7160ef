// Conversations are kept in the browser's IndexedDB. Each is a tree of turns: an edit or a new
// reply is a sibling of the old one. Turns are records of their own, so two tabs lose none.

const opened = new Promise((resolve, reject) => {
  const request = indexedDB.open("jaxllm", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", {keyPath: "id"});
    request.result.createObjectStore("turns", {keyPath: "id"}).createIndex("chat", "chat");
  };
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

// Runs `work` on the two tables, and gives the result of the request that it returns.
async function transact(mode, work) {
  try {
    const transaction = (await opened).transaction(["chats", "turns"], mode);
    const request = work(transaction.objectStore("chats"), transaction.objectStore("turns"));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return request?.result;
  } catch {
    $("problem").textContent = "This browser is not keeping conversations: its storage is full or turned off.";
  }
}

const store = {
  chats: async () => await transact("readonly", chats => chats.getAll()) ?? [],
  turns: async id => await transact("readonly", (_, turns) => turns.index("chat").getAll(id)) ?? [],
  save: (chat, ...changed) => transact("readwrite", (chats, turns) => {
    chats.put(chat);
    changed.forEach(turn => turns.put(turn));
  }),
  // A turn's id starts with its conversation's.
  remove: id => transact("readwrite", (chats, turns) => {
    chats.delete(id);
    turns.delete(IDBKeyRange.bound(`${id}/`, `${id}/\uffff`));
  }),
  removeTurns: (chat, removed) => transact("readwrite", (chats, turns) => {
    chats.put(chat);
    removed.forEach(turn => turns.delete(turn.id));
  }),
};

// Later ids sort after earlier ones.
let lastTime = 0;
function newId() {
  lastTime = Math.max(Date.now(), lastTime + 1);
  return lastTime.toString(36) + Math.random().toString(36).slice(2, 8);
}
