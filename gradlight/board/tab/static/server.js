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
