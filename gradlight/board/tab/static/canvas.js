// Drawing on a canvas, in the colours that the style sheet names.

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

export function label(context, text, x, y, align = "left", ink = "muted", most = undefined) {
  Object.assign(context, { textAlign: align, fillStyle: colour(ink) });
  context.fillText(text, x, y, most);
}

export function box(context, ink, ...rectangle) {
  context.fillStyle = colour(ink);
  context.fillRect(...rectangle);
}

// A label on a filled background, centred on `x` as far as the limits allow. Returns its left and right edge.
export function badge(context, text, x, y, ink, [left, right]) {
  const width = context.measureText(text).width + 10;
  const start = Math.max(Math.min(x - width / 2, right - width), left);
  context.fillStyle = colour(ink);
  context.beginPath();
  context.roundRect(start, y - 8, width, 16, 3);
  context.fill();
  label(context, text, start + 5, y + 0.5, "left", "page");
  return [start, start + width];
}
