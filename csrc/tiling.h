// Groups a step's queries so that a page that several of them share is read once.
#pragma once
#include <utility>
#include <vector>

#include "runtime.h"

class Tiler {
public:
    // `rows` are the rows that attend, or null for all.
    Tiling build(const Step& step, const int32_t* rows, int count, const Attention& spec,
                 int threads);

private:
    struct Sequence {
        int32_t first_query, end_query, table, end;
    };

    void split(int first, int end, int page);
    int cut(int kv_heads, int threads);
    void relate();
    bool independent(const Step& step);
    int32_t page_of(const Sequence& sequence, int page) const;

    const int32_t* pages_ = nullptr;
    std::vector<int32_t> rows_;
    std::vector<std::pair<int32_t, int32_t>> written_;  // pages, each with its tile
    std::vector<Sequence> sequences_;
    std::vector<Tile> whole_, tiles_;  // before and after cutting
    std::vector<Segment> segments_;
};
