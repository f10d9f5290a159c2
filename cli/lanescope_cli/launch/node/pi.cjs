// A pi extension: it sends pi's model calls through lanescope's proxy, each with the id of its session.
"use strict";

const reroute = require("./reroute.cjs");

module.exports = function (pi) {
  pi.on("session_start", (_event, context) => {
    reroute.headers["x-lanescope-conversation"] = context.sessionManager.getSessionId();
  });
  if (globalThis.WebSocket) {
    // With a ChatGPT login pi tries a WebSocket first, which the proxy cannot see. When that fails, it uses HTTP.
    globalThis.WebSocket = new Proxy(globalThis.WebSocket, {
      construct(target, parameters, subclass) {
        if (String(parameters[0]).endsWith("/codex/responses")) {
          throw new Error("lanescope records calls over HTTP.");
        }
        return Reflect.construct(target, parameters, subclass);
      },
    });
  }
};
