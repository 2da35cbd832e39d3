#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {

void define_serve(Command& command) {
  struct Arguments {
    ServerOptions server = {.port = 8420};
    std::string token_file, cache_folder, tls_certificate, tls_key;
    bool no_reports = false;
    uint64_t cache_gib = ServerOptions().cache_bytes >> 30;
    StoreArguments store;
  };
  auto& given = command.state<Arguments>();
  command.required("URL", given.store.url,
                   "The stream; one that is not local is relayed through a cache");
  command.optional("--host", given.server.host,
                   "The address to listen on; 0.0.0.0 for all. Beyond loopback, give --token-file");
  command.optional("--port", given.server.port, "The port; 0 takes a free one");
  command.protection("--token-file", given.token_file,
                     "Demand the bearer token in this file from clients");
  command.flag("--public", given.server.is_public,
               "In place of a token: let anyone read the stream, and take no reports");
  command.optional("--connections", given.server.connections, "Clients served at once");
  command.optional("--cache-folder", given.cache_folder,
                   "Where a relay keeps its cache (default: TMPDIR or /var/tmp)");
  command.optional("--cache-gib", given.cache_gib, "The size of that cache");
  command.flag("--keep-cache", given.server.keep_cache,
               "Keep the cache in --cache-folder for the next relay of this URL");
  command.flag("--no-reports", given.no_reports, "Refuse workers' reports, and write nothing");
  command.protection("--tls-certificate", given.tls_certificate,
                     "Speak TLS, with the certificate chain in this PEM file");
  command.protection("--tls-key", given.tls_key, "Its private key, if that is in another file");
  given.store.attach(command, "--upstream-token-file");
  command.run = [&given, &console = command.console()] {
    given.server.token = read_token(given.token_file);
    given.server.cache_folder = given.cache_folder;
    given.server.reports = !given.no_reports;
    given.server.tls_certificate = given.tls_certificate;
    given.server.tls_key = given.tls_key;
    given.server.cache_bytes = std::min<uint64_t>(given.cache_gib, UINT64_MAX >> 30) << 30;
    given.server.warn = [&console](const std::string& message) { console.warn(message); };
    const std::shared_ptr<Store> store = given.store.open();
    const Server server(store, given.server);
    console.result({{"url", server.url()}}, "serving " + store->name() + " at " + server.url());
    run_until_signal(Server::wait);
  };
}

}  // namespace weightpulse::cli
