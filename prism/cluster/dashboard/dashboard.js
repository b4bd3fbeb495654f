// Polls GET /status once a second while the page is visible. Text from the cluster only ever
// becomes text nodes. Nothing is animated, since the browser may share its cores with the cluster.

const POLL_MS = 1000;
const OPERATIONS_SHOWN = 13;
const BOX = { width: 124, height: 44, column: 300, row: 76 };

const byId = (id) => document.getElementById(id);
const whole = (number) => Math.round(number).toLocaleString("en-US");
const counted = (number, one, many) => `${whole(number)} ${number === 1 ? one : many}`;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function byteRate(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  const value = bytes / 1000 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)} ${["B", "kB", "MB", "GB"][power]}/s`;
}

function duration(seconds) {
  return seconds < 1 ? `${(seconds * 1000).toFixed(1)} ms` : `${seconds.toFixed(1)} s`;
}

// A function that gives a counter's growth a second, on the link from one member to another.
function rates(before, after) {
  const index = (status) => new Map(status.links.map((row) => [`${row.from} ${row.to}`, row]));
  const [old, now, seconds] = [index(before), index(after), after.uptime - before.uptime];
  return (field, from, to) => {
    const [first, second] = [old, now].map((links) => links.get(`${from} ${to}`)?.[field] ?? 0);
    return seconds > 0 ? Math.max(0, second - first) / seconds : 0;
  };
}

// Ranks take a row each, and a switch stands level with the middle of its children.
function layOut(topology) {
  const members = new Map([...topology.switches, ...topology.ranks].map((m) => [m.name, { ...m }]));
  let [rows, columns] = [0, 0];
  function place(member, column) {
    const children = (member.children ?? []).map((name) => place(members.get(name), column + 1));
    member.x = column * BOX.column;
    member.y = children.length ? (children[0].y + children.at(-1).y) / 2 : rows++ * BOX.row;
    columns = Math.max(columns, column);
    return member;
  }
  place(members.get(topology.switches[0].name), 0);
  const size = [columns * BOX.column + BOX.width, (rows - 1) * BOX.row + BOX.height];
  return { members, size };
}

function drawEdge(parent, child, rate) {
  const [up, down] = [rate("bytes", child.name, parent.name), rate("bytes", parent.name, child.name)];
  const both = (field) => rate(field, child.name, parent.name) + rate(field, parent.name, child.name);
  const kind = both("lost") ? "lost" : "resent";
  const share = both(kind) / (both("frames") || 1);
  const [x1, y1] = [parent.x + BOX.width, parent.y + BOX.height / 2];
  const [x2, y2] = [child.x, child.y + BOX.height / 2];
  const state = share >= 0.0005 ? "lossy" : up + down ? "busy" : "idle";
  const edge = svg(
    "g",
    { class: `edge ${state}`, "data-name": child.name },
    svg("path", {
      d: `M${x1} ${y1}C${x1 + 22} ${y1} ${x1 + 6} ${y2} ${x1 + 30} ${y2}H${x2}`,
      "stroke-width": 1.5 + Math.max(0, Math.log10(up + down + 1) - 4) * 0.6,
    }),
  );
  if (up + down) {
    edge.append(svg("text", { x: x2 - 6, y: y2 - 8 }, `↑ ${byteRate(up)}  ↓ ${byteRate(down)}`));
  }
  if (state === "lossy") {
    const label = `${(100 * Math.min(1, share)).toFixed(1)}% ${kind}`;
    edge.append(svg("text", { class: "loss", x: x2 - 6, y: y2 + 17 }, label));
  }
  return edge;
}

function drawMember(member, isAwaited) {
  const isSwitch = "children" in member;
  const runs = isSwitch ? [member.backend ?? "card", member.profile] : member.groups;
  const states = { absent: "not connected", silent: "no answer" };
  const usual = runs.filter((word) => word !== "software").join(", ");
  const detail = isAwaited ? "waited for" : (states[member.state] ?? usual);
  const cut = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
  return svg(
    "g",
    {
      class: `member ${isSwitch ? "switch" : "rank"} ${member.state} ${isAwaited ? "awaited" : ""}`,
      transform: `translate(${member.x} ${member.y})`,
      "data-name": member.name,
    },
    svg("title", {}, [member.name, ...runs, member.mac, member.address].filter(Boolean).join("\n")),
    svg("rect", { width: BOX.width, height: BOX.height, rx: isSwitch ? 7 : BOX.height / 2 }),
    svg("circle", { cx: 18, cy: BOX.height / 2, r: 4.5 }),
    svg("text", { class: "name", x: 31, y: 19 }, cut(member.name, 11)),
    svg("text", { class: "detail", x: 31, y: 34 }, cut(detail, 15)),
  );
}

function showTree(status, rate) {
  const { members, size } = layOut(status.topology);
  const awaited = new Set(status.operations.waiting.flatMap((wait) => wait.members));
  const all = [...members.values()];
  const tree = byId("tree");
  tree.setAttribute("viewBox", `-3 -3 ${size[0] + 6} ${size[1] + 6}`);
  tree.style.minWidth = `${size[0] * 0.75}px`;
  tree.style.maxWidth = `${size[0] * 1.1}px`;
  tree.replaceChildren(
    ...all.filter((m) => m.parent).map((m) => drawEdge(members.get(m.parent), m, rate)),
    ...all.map((member) => drawMember(member, awaited.has(member.name))),
  );
}

function showHeader(before, status, rate) {
  const { topology, operations, health } = status;
  const seconds = status.uptime - before.uptime;
  const done = Math.max(0, operations.completed - before.operations.completed);
  const perSecond = seconds > 0 ? done / seconds : 0;
  const sent = topology.ranks.reduce((sum, rank) => sum + rate("bytes", rank.name, rank.parent), 0);
  byId("summary").textContent = [
    `${topology.link} link`,
    counted(topology.switches.length, "switch", "switches"),
    counted(topology.ranks.length, "rank", "ranks"),
  ].join(" · ");
  byId("rate").textContent = perSecond < 100 ? perSecond.toFixed(1) : whole(perSecond);
  byId("throughput").textContent = byteRate(sent);
  byId("completed").textContent = whole(operations.completed);
  byId("failed").textContent = whole(operations.failed);
  byId("failed").className = operations.failed ? "bad" : "";
  if (!health.ready) showState("bad", `missing ${health.missing.join(", ")}`);
  else if (operations.waiting.length) showState("warn", "waiting");
  else showState("good", "ready");
}

function showState(kind, text) {
  byId("state").className = `pill ${kind}`;
  byId("state").textContent = text;
}

function showOperations({ recent, waiting }) {
  byId("waiting").hidden = !waiting.length;
  byId("waiting").textContent = waiting
    .map((w) => `Call ${w.call} of ${w.group} has waited ${duration(w.seconds)}: ${w.reason}`)
    .join("\n");
  byId("no-operations").hidden = recent.length > 0;
  const rows = recent.slice(0, OPERATIONS_SHOWN).map((row) =>
    html(
      "tr",
      {},
      html("td", {}, row.group),
      html("td", { class: "number" }, whole(row.call)),
      html("td", {}, row.what),
      html("td", { class: "number" }, row.seconds === null ? "" : duration(row.seconds)),
      html("td", { class: row.error ? "bad" : "hash" }, row.error ?? row.sha256 ?? "not watched"),
    ),
  );
  // A hash that someone is selecting must stay where it is.
  const selection = getSelection();
  if (selection.isCollapsed || !byId("operations").contains(selection.anchorNode)) {
    byId("operations").replaceChildren(...rows);
  }
}

function showDrops(drops) {
  const totals = new Map();
  for (const [reason, count] of Object.values(drops).flatMap(Object.entries)) {
    totals.set(reason, (totals.get(reason) ?? 0) + count);
  }
  const words = [...totals].sort((a, b) => b[1] - a[1]).map(([why, n]) => `${whole(n)} ${why}`);
  byId("drops").textContent = words.join(" · ") || "none";
}

let faults = {};
let isChangingLoss = false;
let changes = 0; // so that a status from before a change does not move the slider back

function showLoss() {
  const where = byId("loss-where");
  const names = ["", ...Object.keys(faults)];
  if ([...where.options].map((option) => option.value).join() !== names.join()) {
    where.replaceChildren(...names.map((n) => html("option", { value: n }, n || "every switch")));
  }
  if (isChangingLoss) return;
  const chosen = where.value ? [faults[where.value]] : Object.values(faults);
  const percentages = chosen.map(({ loss }) => Number((100 * loss).toFixed(3)));
  const [least, most] = [Math.min(...percentages, 100), Math.max(...percentages, 0)];
  byId("loss").value = most;
  byId("loss-value").textContent = least < most ? `${least}% to ${most}%` : `${most}%`;
}

function showMessage(text) {
  byId("message").hidden = !text;
  byId("message").textContent = text;
}

// A request that may need the token. Gives what `read` makes of the answer, or else null.
async function act(path, options, read) {
  showMessage("");
  try {
    const token = sessionStorage.getItem("token");
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return await read(response);
    const needsToken = response.status === 401;
    byId("token-form").hidden = !needsToken;
    showMessage(needsToken ? "That needs the cluster's token." : (await response.json()).error);
  } catch (error) {
    showMessage(`The request failed: ${error.message}`);
  }
  return null;
}

byId("loss").addEventListener("input", ({ target }) => {
  isChangingLoss = true;
  byId("loss-value").textContent = `${target.value}%`;
});

byId("loss").addEventListener("change", async ({ target }) => {
  const where = byId("loss-where").value;
  const request = { method: "PATCH", body: JSON.stringify({ loss: target.value / 100 }) };
  faults = (await act(where ? `faults/${where}` : "faults", request, (r) => r.json())) ?? faults;
  isChangingLoss = false;
  changes++;
  showLoss();
});

byId("loss-where").addEventListener("change", showLoss);

byId("capture").addEventListener("click", async ({ target }) => {
  const label = target.textContent;
  [target.disabled, target.textContent] = [true, "Capturing…"];
  const file = await act(`capture?seconds=${byId("capture-seconds").value}`, {}, (r) => r.blob());
  [target.disabled, target.textContent] = [false, label];
  if (file) {
    const href = URL.createObjectURL(file);
    html("a", { href, download: "prism.pcap" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
});

byId("token-form").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  byId("token-form").hidden = true;
  showMessage("");
});

// The token comes in the fragment, and does not stay in the address bar or the history.
function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.setItem("token", token);
    history.replaceState(null, "", location.pathname);
  }
}

async function fetchStatus() {
  try {
    const response = await fetch("status", { signal: AbortSignal.timeout(10_000) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

async function poll(before) {
  if (document.hidden) {
    setTimeout(poll, POLL_MS, null);
    return;
  }
  const changesBefore = changes;
  const status = await fetchStatus();
  setTimeout(poll, POLL_MS, status);
  document.querySelector("main").classList.toggle("stale", !status);
  if (!status) {
    showState("bad", "the manager does not answer");
    return;
  }
  const rate = rates(before ?? status, status);
  showHeader(before ?? status, status, rate);
  showTree(status, rate);
  showOperations(status.operations);
  showDrops(status.drops);
  if (changes === changesBefore) faults = status.faults;
  showLoss();
}

byId("how-to-join").textContent = `prism.connect("${location.origin}", rank)`;
addEventListener("hashchange", takeToken);
takeToken();
poll(null);
