// What outlives the tab, in IndexedDB, which can hold images and keys that no script can read out.

const STORES = ["identity", "outbox"];

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

export async function openVault() {
  const opening = indexedDB.open("clawtrio", 1);
  opening.onupgradeneeded = () => STORES.forEach((name) => opening.result.createObjectStore(name));
  const database = await settled(opening);
  const shelf = (name) => {
    const store = (mode) => database.transaction(name, mode).objectStore(name);
    return {
      get: (key) => settled(store("readonly").get(key)),
      all: () => settled(store("readonly").getAll()),
      put: (key, value) => settled(store("readwrite").put(value, key)),
      delete: (key) => settled(store("readwrite").delete(key)),
      clear: () => settled(store("readwrite").clear()),
    };
  };
  return Object.fromEntries(STORES.map((name) => [name, shelf(name)]));
}
