// Who this browser is to the gateway: the shared secret at first, and from then on a key and a token of its own.

const CLIENT = { id: "openclaw-control-ui", mode: "ui", platform: "web", displayName: "Web page" };
const SCOPES = ["operator.admin"];
const CAPS = ["tool-events", "lean-events"];
const ALGORITHM = "Ed25519";

const hex = (bytes) => Array.from(new Uint8Array(bytes), (byte) => byte.toString(16).padStart(2, "0")).join("");
const base64url = (bytes) =>
  btoa(String.fromCharCode(...new Uint8Array(bytes)))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");

/** `crypto.randomUUID` is missing on plain HTTP. */
export const randomId = (bytes = 16) => hex(crypto.getRandomValues(new Uint8Array(bytes)));

export class Identity {
  #shelf;
  deviceId = null;

  constructor(shelf) {
    this.#shelf = shelf;
  }

  static offerSecret(secret) {
    sessionStorage.setItem("secret", secret);
  }

  get hasSecret() {
    return Boolean(sessionStorage.getItem("secret"));
  }

  forgetSecret() {
    sessionStorage.removeItem("secret");
  }

  /** The params of `connect`. The time is the gateway's, so that a wrong clock here does no harm. */
  async answer({ nonce, ts }) {
    const token = sessionStorage.getItem("secret") || undefined;
    const deviceToken = await this.#shelf.get("token");
    const params = { minProtocol: 4, maxProtocol: 4, client: CLIENT, scopes: SCOPES, caps: CAPS };
    const keys = await this.#keys();
    if (!keys) return { ...params, auth: { token } };
    const publicKey = await crypto.subtle.exportKey("raw", keys.publicKey);
    const id = (this.deviceId = hex(await crypto.subtle.digest("SHA-256", publicKey)));
    const text = ["v2", id, CLIENT.id, CLIENT.mode, "operator", SCOPES, ts, token ?? deviceToken, nonce].join("|");
    const signature = await crypto.subtle.sign(ALGORITHM, keys.privateKey, new TextEncoder().encode(text));
    const device = { id, publicKey: base64url(publicKey), signature: base64url(signature), signedAt: ts, nonce };
    return { ...params, auth: { token, deviceToken }, device };
  }

  /** A device's token can be revoked alone and is useless without its key, so it replaces the shared secret. */
  async admitted({ deviceToken }) {
    if (!deviceToken) return;
    await this.#shelf.put("token", deviceToken);
    this.forgetSecret();
  }

  async #keys() {
    const known = await this.#shelf.get("keys");
    if (known) return known;
    // Plain HTTP has no `subtle`, and an older browser no Ed25519. The gateway then decides if the secret is enough.
    const keys = await crypto.subtle?.generateKey(ALGORITHM, false, ["sign"]).catch(() => null);
    if (keys) await this.#shelf.put("keys", keys);
    return keys;
  }
}
