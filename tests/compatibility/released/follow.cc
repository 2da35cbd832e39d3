// A trainer and a worker in one program, joined by the stream at the URL that it is given.
#include <weightpulse/weightpulse.h>

#include <iostream>

namespace wp = weightpulse;

int main(int argc, char** argv) try {
  const auto store = wp::open_store(argc > 1 ? argv[1] : "memory://example");
  const wp::TensorInfo info = {"weight", wp::DType::kBF16, {1000, 1000}};
  wp::Bytes trainer(info.bytes(), 0x3C);
  wp::Bytes worker(info.bytes());

  wp::Publisher publisher(store);
  wp::Subscriber subscriber(store, {{info, worker}});
  for (int step = 0; step < 3; ++step) {
    ++trainer[step];
    const wp::Published published = publisher.publish({{info, trainer}}, step);
    if (const auto update = subscriber.fetch(wp::Seconds(30))) update->commit();
    std::cout << published.bytes << " bytes, " << (worker == trainer ? "identical" : "different")
              << '\n';
  }
  publisher.flush();
} catch (const wp::Error& error) {
  std::cerr << error.what() << '\n';
  return static_cast<int>(error.kind());
}
