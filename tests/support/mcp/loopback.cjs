// Preloaded into a Node server that would listen on every interface: it takes the listening socket
// whose descriptor is in LISTEN_FD instead.
const { Server } = require("node:net");

const listen = Server.prototype.listen;
Server.prototype.listen = function (_port, ready) {
  return listen.call(this, { fd: Number(process.env.LISTEN_FD) }, ready);
};
