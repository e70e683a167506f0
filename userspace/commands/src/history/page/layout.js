// Places boxes in columns, so that most connections run from left to right.

/** @typedef {{id: string, title: string, subtitle: string, kind: string, x: number, y: number}} Box */
/** @typedef {{id: string, from: Box, to: Box, kind: string, flows: Flow[]}} Edge */

const BOX = { width: 170, height: 40, columnGap: 70, rowGap: 24, margin: 24 };
const MAX_ROWS = 20;

/**
 * The length of the longest chain of clients that leads to each box. A cycle is cut where it closes.
 * @param {Box[]} boxes
 * @param {Map<Box, Box[]>} clients
 * @returns {Map<Box, number>}
 */
function depths(boxes, clients) {
  const depth = new Map();
  const visit = (/** @type {Box} */ box) => {
    if (!depth.has(box)) {
      depth.set(box, -1);
      depth.set(box, Math.max(-1, ...clients.get(box).map(visit)) + 1);
    }
    return depth.get(box);
  };
  boxes.forEach(visit);
  return depth;
}

/**
 * Sets each box's position, and returns the size of the whole. Text is never scaled down to fit.
 * @param {Box[]} boxes
 * @param {Edge[]} edges
 * @returns {{width: number, height: number}}
 */
function layOut(boxes, edges) {
  const clients = new Map(boxes.map((box) => [box, []]));
  edges.forEach((edge) => clients.get(edge.to).push(edge.from));
  const depth = depths(boxes, clients);
  // A box that nothing connects to goes just before its nearest server.
  for (const box of boxes.filter((it) => clients.get(it).length === 0)) {
    depth.set(box, Math.min(...edges.filter((edge) => edge.from === box).map((edge) => depth.get(edge.to))) - 1);
  }
  // Long chains share columns, so that the map stays about as wide as it is high.
  const deepest = Math.max(0, ...depth.values());
  const share = Math.ceil((deepest + 1) / Math.max(6, Math.ceil(Math.sqrt(boxes.length) * 0.7)));
  const layers = [];
  boxes.forEach((box) => (layers[Math.floor(depth.get(box) / share)] ??= []).push(box));
  const parts = (/** @type {Box[]} */ layer) => Math.ceil(layer.length / MAX_ROWS);
  const rows = Math.max(1, ...layers.flat(0).map((layer) => Math.ceil(layer.length / parts(layer))));
  const pitch = BOX.height + BOX.rowGap;
  const placed = new Set();
  let x = BOX.margin;
  for (const layer of layers.flat(0)) {
    // Beside its clients, which leaves fewer lines to cross.
    const pull = (/** @type {Box} */ box) => {
      const known = clients.get(box).filter((client) => placed.has(client));
      return known.reduce((sum, client) => sum + client.y, 0) / Math.max(1, known.length);
    };
    layer.sort((one, other) => pull(one) - pull(other) || one.id.localeCompare(other.id));
    const columns = parts(layer);
    // In whole rows, so that the gaps line up, and near the top, so that a tall map starts in view.
    const top = BOX.margin + Math.min(2, Math.floor((rows - Math.ceil(layer.length / columns)) / 2)) * pitch;
    layer.forEach((box, index) => {
      box.x = x + (index % columns) * (BOX.width + BOX.columnGap);
      box.y = top + Math.floor(index / columns) * pitch;
      placed.add(box);
    });
    x += columns * (BOX.width + BOX.columnGap);
  }
  return { width: x, height: rows * pitch + 2 * BOX.margin };
}

/**
 * The curve of an edge, and its arrowhead.
 * @param {Edge} edge
 * @returns {{line: string, head: string}}
 */
function route({ from, to, kind }) {
  // A pair of boxes may have an edge of each kind.
  const middle = BOX.height / 2 + { forward: 0, audited: -9, denied: 9 }[kind];
  const [y1, y2] = [from.y + middle - (from === to ? 12 : 0), to.y + middle];
  const [leavesRight, entersLeft] = [to.x >= from.x, to.x > from.x];
  const x1 = from.x + (leavesRight ? BOX.width : 0);
  const x2 = to.x + (entersLeft ? 0 : BOX.width);
  const [out, back] = [leavesRight ? 1 : -1, entersLeft ? -1 : 1];
  const [gap, half] = [BOX.columnGap, BOX.columnGap / 2];
  // Across other columns it runs between two rows, so that it never seems to start at a box there.
  const lane = to.y + (y1 < y2 ? -BOX.rowGap / 2 : BOX.height + BOX.rowGap / 2) + (middle - BOX.height / 2) / 2;
  const across = `${x1 + out * half},${lane} ${x1 + out * gap},${lane} H${x2 + back * gap} C${x2 + back * half},${lane}`;
  const isFar = Math.abs(x2 - x1) > gap;
  return {
    line: `M${x1},${y1} C${x1 + out * half},${y1} ${isFar ? across : ""} ${x2 + back * half},${y2} ${x2 + back * 7},${y2}`,
    head: `M${x2},${y2} l${back * 9},-4.5 v9 z`,
  };
}
