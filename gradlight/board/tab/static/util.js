// Helpers for the page. Text from a run only ever reaches the DOM as text nodes.

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export async function ask(question, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
  const response = await fetch(`./${question}?${new URLSearchParams(given)}`);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// The server sends float32s. -Infinity means that nothing was written, and NaN a non-finite gradient.
export function floats(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Float32Array(bytes.buffer);
}

export const isMissing = (value) => value === -Infinity;
export const isNonFinite = (value) => Number.isNaN(value) || value === Infinity;
export const isPositive = (value) => value > 0 && value < Infinity;
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export function format(value, digits = 3) {
  if (isMissing(value)) return "no gradient";
  if (isNonFinite(value)) return "NaN or Inf";
  const size = Math.abs(value);
  if (size === 0 || (size >= 0.01 && size < 10000)) return String(Number(value.toPrecision(digits)));
  return value.toExponential(digits - 1).replace(/\.?0+e/, "e").replace("e+", "e");
}

// [low, high] of log10 over the positive values, at least `least` decades wide.
export function logRange(series, least = 1) {
  let low = Infinity;
  let high = -Infinity;
  for (const values of series) {
    for (const value of values) {
      if (!isPositive(value)) continue;
      low = Math.min(low, value);
      high = Math.max(high, value);
    }
  }
  if (low > high) return [0, least];
  [low, high] = [Math.log10(low), Math.log10(high)];
  const padding = Math.max(least - (high - low), 0) / 2;
  return [low - padding, high + padding];
}

export function decades([low, high], most) {
  const stride = Math.max(Math.ceil((high - low) / most), 1);
  const found = [];
  for (let power = Math.ceil(low / stride) * stride; power <= high; power += stride) found.push(power);
  return found;
}

export const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

// Sizes a canvas for the screen's pixel density, and returns its context.
export function surface(canvas, width, height) {
  const ratio = window.devicePixelRatio || 1;
  [canvas.width, canvas.height] = [Math.round(width * ratio), Math.round(height * ratio)];
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const context = canvas.getContext("2d");
  context.scale(ratio, ratio);
  context.font = "11px Roboto, system-ui, sans-serif";
  context.textBaseline = "middle";
  return context;
}

export function label(context, text, x, y, align = "left", ink = "muted") {
  Object.assign(context, { textAlign: align, fillStyle: colour(ink) });
  context.fillText(text, x, y);
}

export function box(context, ink, ...rectangle) {
  context.fillStyle = colour(ink);
  context.fillRect(...rectangle);
}
