// Requests to app.py.

async function sendRequest(method, segments, body, signal) {
  const url = `/api/${segments.map(encodeURIComponent).join("/")}`;
  const headers = { "Content-Type": "application/json" };
  const response = await fetch(url, { method, headers, body: JSON.stringify(body), signal });
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({}));
    throw new Error(error ?? `The request failed with status ${response.status}.`);
  }
  return response;
}

export async function fetchJson(method, segments, body) {
  return (await sendRequest(method, segments, body)).json();
}

/** Yields each object of a JSON Lines response. */
export async function* streamJson(method, segments, body, signal) {
  const response = await sendRequest(method, segments, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}
