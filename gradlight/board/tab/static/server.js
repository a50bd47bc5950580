// Asks the plugin's Python side. Addresses are relative, so they hold under a path prefix and behind a proxy.

const TIMEOUT_MS = 120_000;
const latest = new Map();

// The last answer of each slot is kept until its query changes.
export async function ask(question, query, slot = question) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
  const address = `./${question}?${new URLSearchParams(given)}`;
  if (latest.get(slot)?.address !== address) {
    const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => null);
    if (response?.status === 400) throw new Error(await response.text());
    if (!response?.ok)
      throw new Error(response ? `TensorBoard answers with HTTP ${response.status}.` : "TensorBoard cannot be reached.");
    latest.set(slot, { address, answer: await response.json() });
  }
  return latest.get(slot).answer;
}

// Numbers come as float32s in base64, those of one run after those of the other. Returns an array for each run.
export function floats(base64, runs = 1) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const size = bytes.length / 4 / runs;
  return Array.from({ length: runs }, (_, run) => new Float32Array(bytes.buffer, 4 * run * size, size));
}
