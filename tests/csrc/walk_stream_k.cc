// Prints stream-K's segments, for test_stream_k.py. Each line of input is one launch:
// TILES K_TILES CLUSTERS PARTS
#include <cstdio>

#include "sm90/schedule/stream_k.h"

int main() {
  using namespace jaxgemm::sm90;
  for (int tiles, k_tiles, clusters, parts;
       std::scanf("%d %d %d %d", &tiles, &k_tiles, &clusters, &parts) == 4;) {
    const StreamK schedule(tiles, k_tiles, clusters, parts);
    std::printf("[%d, %d, [", schedule.first_shared(), schedule.parts());
    const char* comma = "";
    for (int cluster = 0; cluster < schedule.clusters(); ++cluster) {
      Segment x;
      for (int turn = 0; (x = schedule.segment(cluster, turn)).k_range.size() > 0; ++turn) {
        std::printf("%s[%d, %d, %d, %d", comma, cluster, x.tile, x.k_range.begin, x.k_range.end);
        for (int span = 1; span < schedule.parts(); span *= 2) {
          std::printf(", %d", x.part.second_run(span) < schedule.parts() ? x.part.slot(span) : -1);
        }
        std::printf("]");
        comma = ", ";
      }
    }
    std::printf("]]\n");
  }
}
