// Sends this process's model calls through lanescope's proxy, which relays each to the origin that it was meant for.
"use strict";

const PROVIDERS = ["https://api.openai.com", "https://api.anthropic.com"];
const CHATGPT = "https://chatgpt.com/backend-api/codex/";
// pi loads an extension afresh on a reload, and `fetch` is to be wrapped only once.
const STATE = Symbol.for("lanescope.reroute");

function install(settings) {
  const state = { headers: { ...settings.headers } };
  const modelPath = new RegExp(`(${settings.endings.join("|")})/?$`);
  const direct = globalThis.fetch;

  function isModelCall(url, init) {
    // A dispatcher of the program's own can hold a client certificate, which the proxy does not have.
    if (settings.ownOrigins.includes(url.origin) || init?.dispatcher) return false;
    if (PROVIDERS.includes(url.origin) || url.href.startsWith(CHATGPT)) return true;
    // Chat services and mailers have a `/messages` too, but no model.
    return modelPath.test(url.pathname) && typeof init?.body === "string" && init.body.includes('"model"');
  }

  function fetch(input, init) {
    const isRequest = input instanceof Request;
    const address = isRequest ? input.url : String(input);
    if (!URL.canParse(address)) return direct(input, init);
    const url = new URL(address);
    if (!isModelCall(url, init)) return direct(input, init);
    const headers = new Headers(init?.headers ?? (isRequest ? input.headers : undefined));
    for (const [name, value] of Object.entries(state.headers)) {
      if (!headers.has(name)) headers.set(name, value);
    }
    headers.set(settings.originHeader, url.origin);
    const moved = settings.proxy + url.pathname + url.search;
    return direct(isRequest ? new Request(moved, input) : moved, { ...init, headers });
  }

  if (direct && URL.canParse) {
    globalThis.fetch = fetch;
    for (const [name, value] of Object.entries(settings.hidden)) {
      if (process.env[name] === value) delete process.env[name];
    }
  }
  return state;
}

if (process.env.LANESCOPE_REROUTE) {
  globalThis[STATE] = globalThis[STATE] || install(JSON.parse(process.env.LANESCOPE_REROUTE));
}
module.exports = globalThis[STATE];
