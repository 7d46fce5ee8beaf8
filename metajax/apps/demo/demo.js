const FIRST_CLASSES = 3;
const run = await (await fetch("run")).json();
const status = document.querySelector("#status");
const addButton = document.querySelector("#add");
const classes = [];

/** Let a mouse, pen or finger draw on the element's canvas. Returns its strokes, which stay current. */
function pad(element) {
  const canvas = element.querySelector("canvas");
  const ink = Object.assign(canvas.getContext("2d"), { lineWidth: canvas.width / 32, lineCap: "round" });
  const strokes = [];
  let pointer = null;

  function extend(event) {
    const box = canvas.getBoundingClientRect();
    const point = [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height].map(
      (share) => Math.round(1000 * Math.min(1, Math.max(0, share))) / 1000,
    );
    const stroke = strokes.at(-1);
    ink.beginPath();
    ink.moveTo(...(stroke.at(-1) ?? point).map((share) => share * canvas.width));
    ink.lineTo(...point.map((share) => share * canvas.width + 0.01)); // a line of no length would leave no dot
    ink.stroke();
    stroke.push(point);
    refresh();
  }

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button !== 0 || pointer !== null) return;
    canvas.setPointerCapture((pointer = event.pointerId));
    strokes.push([]);
    extend(event);
  });
  canvas.addEventListener("pointermove", (event) => event.pointerId === pointer && extend(event));
  for (const type of ["pointerup", "pointercancel"]) {
    canvas.addEventListener(type, (event) => event.pointerId === pointer && (pointer = null));
  }
  element.querySelector("button").addEventListener("click", () => {
    strokes.length = 0;
    pointer = null;
    ink.clearRect(0, 0, canvas.width, canvas.height);
    refresh();
  });
  return strokes;
}

function addClass() {
  const card = document.querySelector("#class").content.firstElementChild.cloneNode(true);
  const name = card.querySelector("input");
  name.value = name.placeholder = `Class ${classes.length + 1}`;
  name.addEventListener("input", refresh);
  document.querySelector("#classes").append(card);
  classes.push({ card, name, strokes: pad(card) });
  addButton.disabled = classes.length >= run.most_classes;
}

function show({ probabilities = [], error }) {
  const best = probabilities.indexOf(Math.max(...probabilities));
  classes.forEach(({ card }, i) => {
    card.classList.toggle("best", i === best);
    card.querySelector("progress").value = probabilities[i] ?? 0;
    card.querySelector("output").textContent = i in probabilities ? `${Math.round(100 * probabilities[i])}%` : "";
  });
  status.textContent = error ?? `It looks like ${classes[best].name.value || classes[best].name.placeholder}.`;
}

async function ask() {
  const examples = classes.map(({ strokes }) => strokes);
  if (examples.filter((strokes) => strokes.length).length < 2) return { error: "Draw two or more classes first." };
  if (!query.length) return { error: "Now draw here." };
  const headers = { "Content-Type": "application/json" };
  try {
    return await (await fetch("predict", { method: "POST", headers, body: JSON.stringify({ examples, query }) })).json();
  } catch {
    return { error: "The server does not answer. Is metajax demo still running?" };
  }
}

// One request at a time, and always one more after the last move, so answers never queue up or overtake.
let stale = false;
async function refresh() {
  stale = true;
  if (status.ariaBusy === "true") return;
  status.ariaBusy = "true";
  while (stale) {
    stale = false;
    show(await ask());
  }
  status.ariaBusy = "false";
}

const query = pad(document.querySelector("#query"));
document.querySelector("#run").textContent = `${run.method}, meta-trained on ${run.data}`;
addButton.addEventListener("click", addClass);
while (classes.length < Math.min(FIRST_CLASSES, run.most_classes)) addClass();
refresh();
