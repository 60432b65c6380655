// Prints each cluster's place in a wave, for every size of grid, for test_tile_scheduler.py.
#include <cstdio>

#include "sm90/schedule/gpc_order.h"

int main() {
  using jaxgemm::sm90::GpcOrder;
  for (int clusters = 1; clusters <= GpcOrder::kSms / GpcOrder::kClusterSize; ++clusters) {
    const GpcOrder order(clusters);
    for (int cluster = 0; cluster < clusters; ++cluster) std::printf("%d ", order.place(cluster));
    std::printf("\n");
  }
}
