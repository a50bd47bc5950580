// The page's place inside TensorBoard, whose theme it follows.
// The view is kept in TensorBoard's URL. Its fragment is `#TAB&KEY=VALUE&...`, and other tabs leave unknown keys alone.

const PREFIX = "gl.";
// `step` is the chosen step, or FIRST-LAST for the one of those where the layer peaks. That is in the first run, unless
// `peak` is "versus". `from` and `to` are the zoom.
const KEYS = ["run", "versus", "view", "statistic", "colour", "filter", "layer", "step", "peak", "from", "to", "open"];
const PATTERNS = { step: /^\d+(-\d+)?$/, from: /^\d+$/, to: /^\d+$/, colour: /^(relative|ratio)$/ };
const host = window.parent;

// Each key's text, or null for its default.
export function readAddress() {
  const given = new URLSearchParams(host.location.hash.slice(1));
  const valid = (key, value) => (value && (PATTERNS[key]?.test(value) ?? true) ? value : null);
  return Object.fromEntries(KEYS.map((key) => [key, valid(key, given.get(PREFIX + key))]));
}

export function writeAddress(state, { replace }) {
  const others = host.location.hash
    .slice(1)
    .split("&")
    .filter((part) => !part.startsWith(PREFIX));
  const own = KEYS.filter((key) => state[key] !== null).map((key) => `${PREFIX}${key}=${encodeURIComponent(state[key])}`);
  const address = Object.assign(new URL(host.location.href), { hash: [...others, ...own].join("&") }).href;
  if (address !== host.location.href) host.history[replace ? "replaceState" : "pushState"](host.history.state, "", address);
}

// Back, Forward, or a link pasted into the address bar.
export const onAddress = (listener) => host.addEventListener("popstate", listener);

export function onTheme(listener) {
  const tell = () => listener(host.document.body.classList.contains("dark-mode"));
  new MutationObserver(tell).observe(host.document.body, { attributeFilter: ["class"] });
  tell();
}

export const loadStyle = () =>
  new Promise((onload) => document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href: "./style.css", onload })));
