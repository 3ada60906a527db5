// What a pane keeps while it is drawn again: what is unfolded, and the fields that are being typed in.

/** The paths of the values that the reader has folded or unfolded. They hold from step to step. */
export const folds = new Map();

const elements = new Map();

/** The same element for the same key, so that drawing the pane again wipes no text. */
export function kept(key, make) {
  if (!elements.has(key)) elements.set(key, make());
  return elements.get(key);
}

/** Call `draw`, and give the focus back to what had it, or else to `pane`. */
export function keepingFocus(pane, draw) {
  const focused = pane.contains(document.activeElement) && document.activeElement;
  draw();
  if (focused) (focused.isConnected ? focused : pane).focus({ preventScroll: true });
}
