#include "tiling.h"

#include <algorithm>

namespace {

// Few enough that a tile's scores stay in a core's second-level cache, and that its tasks, one for
// each KV head, keep every thread busy to the end.
int rows_per_tile(int rows, int longest, int kv_heads, int group, int threads) {
    constexpr int FEWEST_QUERIES = 9;
    const int most = std::max(1, (longest > 2048 ? 24 : 48) / group);
    const auto uneven = [&](int tasks) { return tasks % threads && tasks < 8 * threads; };
    const int fewest_tiles = (rows + most - 1) / most;
    int tiles = fewest_tiles;
    while (uneven(tiles * kv_heads) && rows / (tiles + 1) * group >= FEWEST_QUERIES) tiles++;
    return tiles == fewest_tiles ? most : (rows + tiles - 1) / tiles;
}

}  // namespace

Tiling Tiler::build(const Step& step, const int32_t* rows, int count, const Attention& spec,
                    int threads) {
    pages_ = step.pages;
    rows_.resize(count);
    int longest = 0;
    for (int i = 0; i < count; i++) {
        rows_[i] = rows ? rows[i] : i;
        longest = std::max(longest, step.positions[rows_[i]] + 1);
    }
    int group = 1;  // the most query heads of one KV head
    for (int kv = 0; kv < spec.kv_heads; kv++)
        group = std::max(group, spec.first_head[kv + 1] - spec.first_head[kv]);
    const int most_rows = rows_per_tile(count, longest, spec.kv_heads, group, threads);
    int most_pages = 0;
    tiles_.clear();
    segments_.clear();
    for (int first = 0, end; first < count; first = end) {
        sequences_.clear();
        for (end = first; end < count && end - first < most_rows; end++) {
            const int table = step.tables[rows_[end]], length = step.positions[rows_[end]] + 1;
            if (end > first && pages_[table] != pages_[sequences_[0].table]) break;
            if (end == first || table != sequences_.back().table)
                sequences_.push_back({end - first, 0, table, 0});
            sequences_.back().end_query = end - first + 1;
            sequences_.back().end = std::max(sequences_.back().end, length);
        }
        const int first_segment = int(segments_.size());
        split(0, int(sequences_.size()), 0);
        int pages = 0;
        for (auto s = segments_.begin() + first_segment; s < segments_.end(); s++)
            pages += (s->end - 1) / PAGE_TOKENS + 1 - s->first_page;
        most_pages = std::max(most_pages, pages);
        const bool related =
            first && pages_[step.tables[rows_[first - 1]]] == pages_[sequences_[0].table];
        const int first_relative = related ? tiles_.back().first_relative : int(tiles_.size());
        tiles_.push_back({&rows_[first], first, end - first, first_segment, int(segments_.size()),
                          first_relative, 0});
        tiles_[first_relative].relatives++;
    }
    for (Tile& tile : tiles_) tile.relatives = tiles_[tile.first_relative].relatives;
    return {tiles_.data(),      segments_.data(),
            int(tiles_.size()), most_rows,
            most_rows * group,  longest,
            most_pages,         count == step.rows && independent(step)};
}

bool Tiler::independent(const Step& step) {
    written_.clear();
    for (int index = 0; index < int(tiles_.size()); index++)
        for (int r = 0; r < tiles_[index].count; r++) {
            const int row = tiles_[index].rows[r];
            written_.emplace_back(pages_[step.tables[row] + step.positions[row] / PAGE_TOKENS],
                                  index);
        }
    std::sort(written_.begin(), written_.end());
    // A tile reads the pages that it writes, so two writers of one page are found here too.
    for (int index = 0; index < int(tiles_.size()); index++)
        for (int s = tiles_[index].first_segment; s < tiles_[index].end_segment; s++)
            for (int at = segments_[s].first_page; at * PAGE_TOKENS < segments_[s].end; at++) {
                const int32_t page = pages_[segments_[s].table + at];
                const auto found =
                    std::lower_bound(written_.begin(), written_.end(), std::pair(page, 0));
                if (found != written_.end() && found->first == page && found->second != index)
                    return false;
            }
    return true;
}

int32_t Tiler::page_of(const Sequence& sequence, int page) const {
    return page * PAGE_TOKENS < sequence.end ? pages_[sequence.table + page] : -1;
}

// The sequences agree on `page`: one segment covers them for as long as they go on agreeing.
void Tiler::split(int first, int end, int page) {
    const Sequence* begin = sequences_.data() + first;
    const auto agree = [&](int at) {
        const int32_t id = page_of(*begin, at);
        return id >= 0 && std::all_of(begin + 1, begin + (end - first),
                                      [&](const Sequence& s) { return page_of(s, at) == id; });
    };
    int next = page + 1, longest = 0;
    while (agree(next)) next++;
    for (int i = first; i < end; i++) longest = std::max(longest, sequences_[i].end);
    segments_.push_back({begin->first_query, sequences_[end - 1].end_query, begin->table, page,
                         std::min(longest, next * PAGE_TOKENS)});
    for (int i = first, j; i < end; i = j) {
        const int32_t id = page_of(sequences_[i], next);
        for (j = i + 1; j < end && page_of(sequences_[j], next) == id;) j++;
        if (id >= 0) split(i, j, next);
    }
}
