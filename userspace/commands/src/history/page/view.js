// Draws the flows. Names reach the page only as text nodes and attribute values.

/** @typedef {{namespace?: string, workload?: string, address?: string, name?: string, node?: string, pods?: string[]}} Peer */
/**
 * @typedef {{source: Peer, destination: Peer, port: ?number, protocol: string, verdict: string, reason: ?string,
 *   audited: boolean, services: string[], connections: number, open: number, lastSeen: string}} Flow
 */

/** With more boxes than this, a namespace that is not the chosen one is drawn as one. */
const MAX_BOXES = 40;
/** Likewise for nodes, and for addresses. */
const MAX_ADDRESSES = 4;
const MAX_LISTED = 200;

const byId = (/** @type {string} */ id) => document.getElementById(id);
/** @type {{flows: Flow[], basis: string}} */
const data = JSON.parse(byId("data").textContent);

/** @param {Peer} peer */
function nameOf(peer) {
  if (peer.workload) return `${peer.namespace}/${peer.workload}`;
  if (peer.node) return `node/${peer.node}`;
  return peer.name ?? (["0.0.0.0", "::"].includes(peer.address) ? `${peer.address}/0` : peer.address);
}

const endsOf = (/** @type {Flow} */ flow) => [flow.source, flow.destination];
const kindOf = (/** @type {Flow} */ flow) =>
  flow.verdict !== "forward" ? "denied" : flow.audited ? "audited" : "forward";

/**
 * @param {Element} parent
 * @param {string} tag
 * @param {Object<string, string|number>} attributes
 * @param {string} text
 */
function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.textContent = text;
  return parent.appendChild(element);
}

function chosenFlows() {
  const [namespace, find] = [byId("namespace").value, byId("find").value.trim().toLowerCase()];
  const isIn = (/** @type {Flow} */ flow) =>
    endsOf(flow).some((peer) => peer.namespace === namespace) ||
    flow.services.some((service) => service.startsWith(`${namespace}/`));
  return data.flows.filter(
    (flow) =>
      (!namespace || isIn(flow)) &&
      (!byId("denied").checked || kindOf(flow) !== "forward") &&
      endsOf(flow).some((peer) => nameOf(peer).toLowerCase().includes(find)),
  );
}

/**
 * @param {Flow[]} flows
 * @returns {{boxes: Box[], edges: Edge[]}}
 */
function graph(flows) {
  const groupOf = (/** @type {Peer} */ peer) =>
    peer.workload ? `namespace ${peer.namespace}` : peer.node ? "nodes" : "addresses";
  const groups = new Map();
  for (const peer of flows.flatMap(endsOf)) {
    groups.set(groupOf(peer), (groups.get(groupOf(peer)) ?? new Set()).add(nameOf(peer)));
  }
  const namespaces = [...groups].filter(([id]) => id.startsWith("namespace "));
  const isCrowded = namespaces.length > 1 && namespaces.reduce((sum, [, all]) => sum + all.size, 0) > MAX_BOXES;
  const describe = (/** @type {Peer} */ peer, /** @type {?string} */ service) => {
    const [id, size] = [groupOf(peer), groups.get(groupOf(peer)).size];
    if (peer.workload && isCrowded && peer.namespace !== byId("namespace").value) {
      return { id, title: peer.namespace, subtitle: `namespace, ${size} workload${size > 1 ? "s" : ""}`, kind: "group" };
    }
    if (peer.workload) {
      const [kind, ...name] = peer.workload.split("/");
      return { id: nameOf(peer), title: name.join("/"), subtitle: `${peer.namespace} · ${kind}`, kind: "workload" };
    }
    if (service && !peer.node) return { id: `svc/${service}`, title: service, subtitle: "Service", kind: "outside" };
    if (size > MAX_ADDRESSES) return { id, title: `${size} ${id}`, subtitle: "", kind: "outside" };
    return { id: nameOf(peer), title: peer.node ?? nameOf(peer), subtitle: peer.node ? "node" : peer.name ? "domain name" : "address", kind: "outside" };
  };
  const [boxes, edges] = [new Map(), new Map()];
  for (const flow of flows) {
    const [from, to] = [describe(flow.source), describe(flow.destination, flow.services[0])].map(
      (box) => boxes.get(box.id) ?? boxes.set(box.id, box).get(box.id),
    );
    const id = `${from.id} → ${to.id} ${kindOf(flow)}`;
    (edges.get(id) ?? edges.set(id, { id, from, to, kind: kindOf(flow), flows: [] }).get(id)).flows.push(flow);
  }
  return { boxes: [...boxes.values()], edges: [...edges.values()] };
}

/**
 * @param {string} title
 * @param {Flow[]} flows
 */
function showDetails(title, flows) {
  const panel = byId("details");
  panel.replaceChildren();
  add(panel, "h2", {}, title);
  const rank = (/** @type {Flow} */ flow) => Number(kindOf(flow) === "forward");
  const sorted = [...flows].sort((one, other) => rank(one) - rank(other) || other.connections - one.connections);
  for (const flow of sorted.slice(0, MAX_LISTED)) {
    const item = add(panel, "div", { class: `flow ${kindOf(flow)}` });
    const port = flow.port === null ? flow.protocol : `${flow.port}/${flow.protocol}`;
    add(item, "b", {}, [port, flow.verdict, flow.reason ?? (flow.audited ? "audited" : "")].join("  "));
    add(item, "div", {}, `${nameOf(flow.source)} → ${nameOf(flow.destination)}`);
    const last = new Date(flow.lastSeen).toLocaleString();
    add(item, "small", {}, `${flow.connections} connections, ${flow.open} open, last ${last}`);
    const lists = { Service: flow.services, from: flow.source.pods, to: flow.destination.pods };
    for (const [label, names] of Object.entries(lists).filter(([, names]) => names?.length)) {
      add(item, "small", {}, `${label} ${names.join(", ")}`);
    }
  }
  if (flows.length > MAX_LISTED) add(panel, "p", {}, `${flows.length - MAX_LISTED} more are not listed.`);
}

function draw() {
  const map = byId("map");
  const { boxes, edges } = graph(chosenFlows());
  const { width, height } = layOut(boxes, edges);
  map.replaceChildren();
  Object.entries({ width, height, class: edges.length > 60 ? "dense" : "" }).forEach((it) => map.setAttribute(...it));
  const elements = new Map();
  const choose = (/** @type {Box|Edge} */ chosen, /** @type {string} */ title, /** @type {Edge[]} */ near) => {
    const lit = new Set(near.flatMap((edge) => [edge, edge.from, edge.to]));
    map.classList.add("focused");
    for (const [item, element] of elements) {
      element.classList.toggle("near", lit.has(item));
      element.classList.toggle("chosen", item === chosen);
    }
    showDetails(title, near.flatMap((edge) => edge.flows));
  };
  // Denied edges last, so that none is hidden.
  for (const edge of edges.sort((one, other) => (one.kind === "denied") - (other.kind === "denied"))) {
    const [element, { line, head }] = [add(map, "g", { class: `edge ${edge.kind}`, "data-id": edge.id }), route(edge)];
    add(element, "path", { d: line });
    add(element, "path", { d: line, class: "target" });
    add(element, "path", { d: head, class: "head" });
    element.onclick = () => choose(edge, `${edge.from.title} → ${edge.to.title}`, [edge]);
    elements.set(edge, element);
  }
  for (const box of boxes) {
    const place = `translate(${box.x},${box.y})`;
    const element = add(map, "g", { class: `box ${box.kind}`, "data-id": box.id, transform: place, tabindex: 0, role: "button" });
    add(element, "title", {}, box.id);
    add(element, "rect", { width: BOX.width, height: BOX.height, rx: 6 });
    for (const [text, y] of [[box.title, 17], [box.subtitle, 32]]) {
      const label = add(element, "text", { x: 9, y }, text);
      for (let kept = 12; kept > 1 && label.getComputedTextLength() > BOX.width - 16; kept -= 1) {
        // Related names differ at their ends.
        label.textContent = `${text.slice(0, kept)}…${text.slice(-kept)}`;
      }
    }
    element.onclick = () => {
      choose(box, box.id, edges.filter((edge) => edge.from === box || edge.to === box));
      if (box.kind === "group") {
        const open = add(byId("details"), "button", { id: "open" }, "Show its workloads");
        byId("details").firstChild.after(open);
        open.onclick = () => ((byId("namespace").value = box.title), draw());
      }
    };
    element.onkeydown = (event) => event.key === "Enter" && element.onclick();
    elements.set(box, element);
  }
  byId("details").replaceChildren();
  add(byId("details"), "p", {}, boxes.length ? "Click a box or a line for its connections." : "No connections match.");
}

const namespaces = new Set(data.flows.flatMap(endsOf).map((peer) => peer.namespace).filter(Boolean));
[...namespaces].sort().forEach((name) => add(byId("namespace"), "option", { value: name }, name));
["namespace", "find", "denied"].forEach((id) => byId(id).addEventListener("input", draw));
byId("canvas").onclick = (event) => event.target.closest(".box, .edge") || draw();
byId("basis").textContent = data.basis;
draw();
