// Calls the gateway.

// Without any key that was typed into the address, which `fetch` would refuse.
export const address = (path) => new URL(path, location.origin + location.pathname);

export class Refused extends Error {
  constructor(status, message) {
    super(message ?? `status ${status}`);
    this.status = status;
  }
}

let key = null;

// In place of the password that the browser remembers.
export function useKey(given) {
  key = given;
}

export async function call(path, method = "GET", patienceMs = 10_000) {
  // No other site's page can send this header, so the gateway takes it as proof of our own.
  const headers = { "x-batchwell-page": "1", ...(key && { authorization: `Bearer ${key}` }) };
  const reply = await fetch(address(path), { method, headers, signal: AbortSignal.timeout(patienceMs) });
  if (reply.ok) return reply.json();
  throw new Refused(reply.status, (await reply.json().catch(() => null))?.error?.message);
}
